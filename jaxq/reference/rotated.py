"""Rows that are coded in a codebook: their values, and their product."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.codebook import Codebook, lloyd_max
from jaxq.formats.format import F32
from jaxq.formats.rotation import RotatedArray, rotate_back
from jaxq.reference.linear import epilogue

Coded = tuple[jax.Array, jax.Array]  # Codes [rows, K / 2], and norms [rows].

_EXACT_RUN = 1024  # So many products of levels add up to less than 2**24.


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


def codebook_linear(x: Coded, w: Coded, bias: jax.Array | None, *, out_dtype: np.dtype[Any]) -> jax.Array:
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
    sums: jax.Array, norms: jax.Array, bias: jax.Array | None, codebook: Codebook, dtype: np.dtype[Any]
) -> jax.Array:
    """The epilogue, given the product of the two rows' norms."""
    return epilogue(sums.astype(F32), norms * (codebook.step * codebook.step), bias, dtype)
