"""RMSNorm, a randomized Hadamard rotation and 4-bit codes."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.formats import nibbles
from jaxq.formats.minifloat import widen

NORM_EPS = 1e-8


def rmsquant(
    x: jax.Array, weight: jax.Array, permutation: jax.Array, signs: jax.Array, bounds: jax.Array, *, rms_eps: float
) -> tuple[jax.Array, jax.Array]:
    """[rows, width] to uint8 [rows, width / 2] and f32 [rows]."""
    x = widen(x)
    normed = x * lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + rms_eps) * widen(weight)[None]
    norms = jnp.sqrt(jnp.sum(normed * normed, axis=1))
    unit = normed / (norms[:, None] + NORM_EPS)
    shuffled = unit[:, within_row(permutation, x.shape[1])] * signs.astype(jnp.float32)[None]
    rotated = hadamard_transform(shuffled) / math.sqrt(x.shape[1])
    return nibbles.pack(nibbles.bucketize(rotated, list(bounds))), norms


def within_row(permutation: jax.Array, width: int) -> jax.Array:
    """Entries out of range, which cannot be seen while tracing, read the last column and never another row."""
    return jnp.minimum(permutation.astype(jnp.uint32), width - 1).astype(jnp.int32)


def hadamard_transform(x: jax.Array) -> jax.Array:
    """`x @ H` for [rows, width], with H[i, j] = (-1)**popcount(i & j)."""
    rows, width = x.shape
    for level in range(width.bit_length() - 1):
        low, high = jnp.unstack(x.reshape(rows, width >> (level + 1), 2, 1 << level), axis=2)
        x = jnp.stack([low + high, low - high], axis=2).reshape(rows, width)
    return x
