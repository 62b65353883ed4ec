"""RMSNorm, a randomized Hadamard rotation and 4-bit codes."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.formats import nibbles
from jaxq.formats.minifloat import widen
from jaxq.formats.rotation import Rotation, rotate


def rmsquant(
    x: jax.Array, weight: jax.Array | None, rotation: Rotation, bounds: jax.Array, *, rms_eps: float
) -> tuple[jax.Array, jax.Array]:
    """[rows, width] to uint8 [rows, width / 2] and f32 [rows]."""
    normed = widen(x) if weight is None else rms_norm(widen(x), widen(weight), rms_eps)
    norms = jnp.sqrt(jnp.sum(normed * normed, axis=1))
    unit = normed / (norms[:, None] + norm_eps(weight is not None))
    return nibbles.pack(nibbles.bucketize(rotate(unit, rotation), list(bounds))), norms


def rms_norm(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + eps) * weight[None]


def norm_eps(is_normed: bool) -> float:
    """What keeps a row of zeros from being divided by zero. Rows that were not normed may well be short."""
    return 1e-8 if is_normed else 1e-12
