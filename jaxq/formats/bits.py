"""f32 values as integers, which no compiler rewrites and no processor flushes to zero."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SIGN = np.int32(-(2**31))
MAGNITUDE = np.int32(0x7FFFFFFF)
INFINITY = np.int32(0x7F800000)
NAN = np.int32(0x7FFFFFFF)  # The one that NVIDIA's instructions produce, so that a spoiled block's codes agree.
SMALLEST_NORMAL = np.int32(0x00800000)
FRACTION = np.int32(0x007FFFFF)
FRACTION_BITS = 23
BIAS = 127


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def unfolded(x: jax.Array) -> jax.Array:
    """Hides a matrix from XLA's constant folder, which can bitcast a transposed one as if it were not transposed."""
    return lax.optimization_barrier(x) if x.ndim > 1 and jnp.issubdtype(x.dtype, jnp.floating) else x


def bits_of(constant: float) -> np.int32:
    return np.float32(constant).view(np.int32)


def magnitude(x: jax.Array) -> jax.Array:
    """The bits of |x|. They order as the values do, with NaN on top, where a float maximum may drop it."""
    return to_bits(x) & MAGNITUDE


def nan_unless(condition: jax.Array, x: jax.Array) -> jax.Array:
    return from_bits(jnp.where(condition, to_bits(x), NAN))


def infinity_to_nan(x: jax.Array) -> jax.Array:
    return nan_unless(magnitude(x) < INFINITY, x)


def up_to_a_power_of_two(x: jax.Array) -> jax.Array:
    """The least one that is not below x, which is positive and normal."""
    return from_bits((to_bits(x) + FRACTION) & ~FRACTION)


def shift_to_nearest_even(significand: jax.Array, places: jax.Array) -> jax.Array:
    """`significand / 2**places`, rounded. `places` is at least 1."""
    below_half = (1 << (places - 1)) - 1
    return (significand + below_half + ((significand >> places) & 1)) >> places
