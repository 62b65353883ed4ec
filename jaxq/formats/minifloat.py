"""Casts between f32 and the 8- and 16-bit floats in integer arithmetic, because XLA deletes casts that cancel."""

from typing import NamedTuple, Self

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


class Range(NamedTuple):
    """The finite values of a floating-point type. `least_exponent` is that of its smallest normal one."""

    largest: float
    least_exponent: int
    fraction_bits: int

    @classmethod
    def of(cls, dtype: np.dtype) -> Self:
        info = ml_dtypes.finfo(dtype)
        return cls(largest(dtype), int(info.minexp), int(info.nmant))

    def nearest(self, x: jax.Array) -> jax.Array:
        """The int32 code of |x|. A tie goes to the even significand. It saturates, NaN too."""
        clipped = jnp.minimum(magnitude(x), bits_of(self.largest))
        exponent = jnp.maximum(clipped >> FRACTION_BITS, 1)
        significand = clipped - ((exponent - 1) << FRACTION_BITS)
        binades = exponent - (BIAS + self.least_exponent)  # Above the smallest normal value; negative for subnormals.
        places = jnp.minimum(FRACTION_BITS - self.fraction_bits + jnp.maximum(-binades, 0), 25)
        return (jnp.maximum(binades, 0) << self.fraction_bits) + shift_to_nearest_even(significand, places)

    def bits_of(self, code: jax.Array) -> jax.Array:
        """Those of the f32 that an int32 code without a sign stands for."""
        normal = (code << (FRACTION_BITS - self.fraction_bits)) + ((BIAS + self.least_exponent - 1) << FRACTION_BITS)
        subnormal = to_bits(code.astype(jnp.float32) * 2.0 ** (self.least_exponent - self.fraction_bits))
        return jnp.where(code >> self.fraction_bits == 0, subnormal, normal)


def narrow(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds f32 to nearest even. Saturates, infinities too; keeps NaN and the sign of zero."""
    is_number = magnitude(x) <= INFINITY
    if dtype == F32:
        return nan_unless(is_number, from_bits(jnp.minimum(magnitude(x), bits_of(largest(F32))) | (to_bits(x) & SIGN)))
    dtype = np.dtype(dtype)
    sign_bit = 1 << (8 * dtype.itemsize - 1)
    code = jnp.where(is_number, Range.of(dtype).nearest(x) | ((to_bits(x) >> 31) & sign_bit), sign_bit - 1)
    return lax.bitcast_convert_type(code.astype(f"uint{8 * dtype.itemsize}"), dtype)


def widen(x: jax.Array) -> jax.Array:
    """The f32 with x's stored value, even where XLA would hand on its producer's unrounded one."""
    if x.dtype == F32:
        return x
    info = ml_dtypes.finfo(x.dtype)
    code = lax.bitcast_convert_type(x, f"uint{info.bits}").astype(jnp.int32)
    if x.dtype == BF16:
        return from_bits(code << 16)
    bits = Range.of(x.dtype).bits_of(code & ((1 << (info.bits - 1)) - 1))
    past_largest = bits_of(largest(x.dtype)) + (1 << (FRACTION_BITS - info.nmant))
    if x.dtype != E4M3:  # E4M3 has no infinity: its NaN follows 448 directly.
        bits = jnp.where(bits == past_largest, INFINITY, bits)
    is_nan = (bits >= past_largest) & (bits != INFINITY)
    return from_bits(jnp.where(is_nan, NAN, bits | ((code << (32 - info.bits)) & SIGN)))


def round_stochastically(x: jax.Array, noise: jax.Array, values: Range) -> jax.Array:
    """Moves f32 values to one of their two neighbours in a range, without bias. `noise` is random int32."""
    clipped = jnp.minimum(magnitude(x), bits_of(values.largest))
    step_exponent = jnp.maximum(clipped >> FRACTION_BITS, BIAS + values.least_exponent) - values.fraction_bits
    steps = from_bits(clipped) * from_bits((2 * BIAS - step_exponent) << FRACTION_BITS)
    below = jnp.floor(steps)
    threshold = ((noise & 0xFFFFFF) + 1).astype(jnp.float32) * 2.0**-24
    rounded = jnp.where(steps - below >= threshold, below + 1, below) * from_bits(step_exponent << FRACTION_BITS)
    return nan_unless(magnitude(x) <= INFINITY, from_bits(to_bits(rounded) | (to_bits(x) & SIGN)))
