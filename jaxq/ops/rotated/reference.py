"""RMSNorm, a randomized Hadamard rotation and 4-bit codes; their values, and their product."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import nibbles, packing
from jaxq.formats.codebook import Codebook, lloyd_max
from jaxq.formats.dtypes import F32
from jaxq.formats.epilogue import epilogue
from jaxq.formats.minifloat import widen
from jaxq.formats.rotation import RotatedArray, Rotation, rotate, rotate_back

Coded = tuple[jax.Array, jax.Array]  # Codes [rows, K / 2], and norms [rows].

_EXACT_RUN = 1024  # So many products of levels add up to less than 2**24.


def rmsquant(
    x: jax.Array, weight: jax.Array | None, rotation: Rotation, bounds: jax.Array, *, rms_eps: float
) -> tuple[jax.Array, jax.Array]:
    """[rows, width] to uint8 [rows, width / 2] and f32 [rows]."""
    normed = widen(x) if weight is None else rms_norm(widen(x), widen(weight), rms_eps)
    norms = jnp.sqrt(jnp.sum(normed * normed, axis=1))
    unit = normed / (norms[:, None] + norm_eps(weight is not None))
    return packing.pack(nibbles.bucketize(rotate(unit, rotation), list(bounds))), norms


def rms_norm(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + eps) * weight[None]


def norm_eps(is_normed: bool) -> float:
    """What keeps a row of zeros from being divided by zero. Rows that were not normed may well be short."""
    return 1e-8 if is_normed else 1e-12


def codebook_of(codes: jax.Array) -> Codebook:
    return lloyd_max(2 * codes.shape[-1])


def levels_of(codes: jax.Array, codebook: Codebook) -> jax.Array:
    """uint8 [rows, K / 2] to int8 [rows, K], a byte at a time."""
    pairs = np.stack([np.tile(codebook.levels, 16), np.repeat(codebook.levels, 16)], 1).view(np.uint16)[:, 0]
    return jnp.asarray(pairs).at[codes].get(mode="promise_in_bounds").view(np.int8)


def decode(q: RotatedArray) -> jax.Array:
    """f32 [rows, K], rotated back."""
    codebook = codebook_of(q.codes)
    return rotate_back(levels_of(q.codes, codebook).astype(F32), q.rotation) * (q.norms * codebook.step)[:, None]


def codebook_linear(x: Coded, w: Coded, bias: jax.Array | None, *, out_dtype: np.dtype) -> jax.Array:
    """[M, N]. The levels' sum is exact, and the rotation cancels in it."""
    (x_codes, x_norms), (w_codes, w_norms), codebook = x, w, codebook_of(w[0])
    sums = _integer_product(levels_of(x_codes, codebook), levels_of(w_codes, codebook))
    bias = None if bias is None else bias.astype(F32)[None]
    return lax.optimization_barrier(with_norms(sums, x_norms[:, None] * w_norms[None], bias, codebook, out_dtype))


def _integer_product(x: jax.Array, w: jax.Array) -> jax.Array:
    """In f32, a run at a time, since without its autotuner XLA's int8 product can be wrong on a GPU."""
    runs = (np.s_[:, start : start + _EXACT_RUN] for start in range(0, x.shape[1], _EXACT_RUN))
    return functools.reduce(jnp.add, ((x[run].astype(F32) @ w[run].astype(F32).T).astype(np.int32) for run in runs))


def with_norms(
    sums: jax.Array, norms: jax.Array, bias: jax.Array | None, codebook: Codebook, dtype: np.dtype
) -> jax.Array:
    """The epilogue, given the product of the two rows' norms."""
    return epilogue(sums.astype(F32), norms * (codebook.step * codebook.step), bias, dtype)
