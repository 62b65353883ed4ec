"""Casts between f32 and the 8- and 16-bit floats in integer arithmetic, because XLA deletes casts that cancel."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from jaxq.formats.bits import (
    BIAS,
    FRACTION_BITS,
    INFINITY,
    NAN,
    SIGN,
    bits_of,
    from_bits,
    magnitude,
    nan_unless,
    shift_to_nearest_even,
    to_bits,
)
from jaxq.formats.dtypes import BF16, E4M3, F32, largest


def narrow(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds f32 to nearest even. Saturates, infinities too; keeps NaN and the sign of zero."""
    clipped = jnp.minimum(magnitude(x), bits_of(largest(dtype)))
    is_number = magnitude(x) <= INFINITY
    if dtype == F32:
        return nan_unless(is_number, from_bits(clipped | (to_bits(x) & SIGN)))
    info = ml_dtypes.finfo(dtype)
    exponent = jnp.maximum(clipped >> FRACTION_BITS, 1)
    significand = clipped - ((exponent - 1) << FRACTION_BITS)
    binades = exponent - (BIAS + info.minexp)  # Above the smallest normal value; negative for subnormals.
    places = jnp.minimum(FRACTION_BITS - info.nmant + jnp.maximum(-binades, 0), 25)
    code = (jnp.maximum(binades, 0) << info.nmant) + shift_to_nearest_even(significand, places)
    sign_bit = 1 << (info.bits - 1)
    code = jnp.where(is_number, code | ((to_bits(x) >> 31) & sign_bit), sign_bit - 1)
    return lax.bitcast_convert_type(code.astype(f"uint{info.bits}"), dtype)


def widen(x: jax.Array) -> jax.Array:
    """The f32 with x's stored value, even where XLA would hand on its producer's unrounded one."""
    if x.dtype == F32:
        return x
    info = ml_dtypes.finfo(x.dtype)
    code = lax.bitcast_convert_type(x, f"uint{info.bits}").astype(jnp.int32)
    if x.dtype == BF16:
        return from_bits(code << 16)
    unsigned = code & ((1 << (info.bits - 1)) - 1)
    normal = (unsigned << (FRACTION_BITS - info.nmant)) + ((BIAS + info.minexp - 1) << FRACTION_BITS)
    subnormal = to_bits(unsigned.astype(jnp.float32) * float(info.smallest_subnormal))
    bits = jnp.where(unsigned >> info.nmant == 0, subnormal, normal)
    past_largest = bits_of(largest(x.dtype)) + (1 << (FRACTION_BITS - info.nmant))
    if x.dtype != E4M3:  # E4M3 has no infinity: its NaN follows 448 directly.
        bits = jnp.where(bits == past_largest, INFINITY, bits)
    is_nan = (bits >= past_largest) & (bits != INFINITY)
    return from_bits(jnp.where(is_nan, NAN, bits | ((code << (32 - info.bits)) & SIGN)))


def round_stochastically(x: jax.Array, noise: jax.Array, dtype: np.dtype) -> jax.Array:
    """Moves f32 values to one of their two neighbours in `dtype`, without bias. `noise` is random int32."""
    info = ml_dtypes.finfo(dtype)
    clipped = jnp.minimum(magnitude(x), bits_of(largest(dtype)))
    step_exponent = jnp.maximum(clipped >> FRACTION_BITS, BIAS + info.minexp) - info.nmant
    steps = from_bits(clipped) * from_bits((2 * BIAS - step_exponent) << FRACTION_BITS)
    below = jnp.floor(steps)
    threshold = ((noise & 0xFFFFFF) + 1).astype(jnp.float32) * 2.0**-24
    rounded = jnp.where(steps - below >= threshold, below + 1, below) * from_bits(step_exponent << FRACTION_BITS)
    return nan_unless(magnitude(x) <= INFINITY, from_bits(to_bits(rounded) | (to_bits(x) & SIGN)))
