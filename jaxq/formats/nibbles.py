"""4-bit codes: E2M1 casts, which Hopper has no instruction for, INT4, and codebooks."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.bits import bits_of, from_bits, to_bits
from jaxq.formats.primitives import Primitives

_WHOLE = 2.0**23  # Adding this rounds to an integer, ties to even, and leaves it in the low bits.


def encode_e2m1(x: jax.Array, primitives: Primitives) -> jax.Array:
    """The codes of |x|: nearest even, saturating, NaN too. Only the low byte of each int32 counts."""
    # The code is a concave function of the size: the least of three lines, and of 7.
    halves, ones, twos = (
        to_bits(primitives.line_of_magnitude(x, slope, _WHOLE + offset)) for slope, offset in ((2, 0), (1, 2), (0.5, 4))
    )
    return jnp.minimum(jnp.minimum(halves, ones), jnp.minimum(twos, bits_of(_WHOLE + 7)))


def e2m1_sign(x: jax.Array, *, keep: jax.Array) -> jax.Array:
    return (to_bits(x) >> 28) & jnp.where(keep, np.int32(8), np.int32(0))


def decode_e2m1(codes: jax.Array) -> jax.Array:
    """int32 codes to f32."""
    size, half = codes & 7, bits_of(0.5)
    return from_bits(jnp.where(size < 2, size * half, (size << 22) + half) | ((codes & 8) << 28))


def encode_int4(x: jax.Array, signed: jax.Array, keeps_sign: jax.Array, primitives: Primitives) -> jax.Array:
    """In two's complement: nearest even and saturating, NaN too, with the sign of `signed`."""
    negative = (to_bits(signed) >> 31) & jnp.where(keeps_sign, np.int32(-1), np.int32(0))
    size = jnp.minimum(to_bits(primitives.line_of_magnitude(x, 1, _WHOLE)) - bits_of(_WHOLE), 7 - negative)
    return ((size ^ negative) - negative) & 15


def bucketize(x: jax.Array, bounds: Sequence[jax.Array]) -> jax.Array:
    """How many of 2**n - 1 ascending bounds lie strictly below x, by a binary search without gathers."""
    code = jnp.zeros(x.shape, jnp.int32)
    while bounds:
        middle = len(bounds) // 2
        above = x > bounds[middle]
        code = jnp.where(above, code | (middle + 1), code)
        bounds = [jnp.where(above, high, low) for low, high in zip(bounds[:middle], bounds[middle + 1 :], strict=True)]
    return code
