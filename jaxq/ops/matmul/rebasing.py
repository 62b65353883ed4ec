"""Moves a power of two from a weight's block scales to its rows, so that a type with few exponents holds its values."""

import jax
import jax.numpy as jnp

from jaxq.formats.bits import BIAS, FRACTION_BITS, from_bits, magnitude
from jaxq.formats.dtypes import F32

_NOT_FINITE = 2 * BIAS + 1  # As an exponent's bits.


def rebased(block_scales: jax.Array, top: int, height: int, rows: int) -> tuple[jax.Array, jax.Array]:
    """Scales whose largest exponent in each row is `top`, and the f32 factor that each of the `rows` then lacks.

    The scales are [..., blocks of `height` rows, blocks], in f32 or as E8M0's bytes.
    """
    is_f32 = block_scales.dtype == F32
    exponents = magnitude(block_scales) >> FRACTION_BITS if is_f32 else block_scales.astype(jnp.int32)
    is_finite = exponents < _NOT_FINITE
    largest = jnp.where(is_finite, exponents, 0).max(-1, keepdims=True) - BIAS
    shift = jnp.clip(largest - top, 1 - BIAS, BIAS - 1)
    if is_f32:
        block_scales = block_scales * _power_of_two(-shift)
    else:
        block_scales = jnp.where(is_finite, jnp.maximum(exponents - shift, 0), exponents).astype(block_scales.dtype)
    return block_scales, jnp.repeat(_power_of_two(shift[..., 0]), height, -1)[..., :rows]


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return from_bits((exponent + BIAS) << FRACTION_BITS)
