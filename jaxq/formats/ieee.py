"""Correctly rounded f32 products and quotients, subnormals included, in integer arithmetic.

XLA divides approximately, reassociates products and, on the CPU, flushes subnormals.
"""

import jax
import jax.numpy as jnp

from jaxq.formats.bits import (
    BIAS,
    FRACTION,
    FRACTION_BITS,
    INFINITY,
    NAN,
    SIGN,
    SMALLEST_NORMAL,
    from_bits,
    magnitude,
    shift_to_nearest_even,
    to_bits,
)

_GUARD_BITS = 6


def multiply(narrow: jax.Array, x: jax.Array) -> jax.Array:
    """`narrow * x`, where `narrow` has at most six significant bits, as codes and powers of two have."""
    a, b = magnitude(narrow), magnitude(x)
    (a_significand, a_exponent), (b_significand, b_exponent) = _split(a), _split(b)
    product = (a_significand >> (FRACTION_BITS + 1 - _GUARD_BITS)) * b_significand
    carry = product >> (FRACTION_BITS + _GUARD_BITS)
    return _join(
        product << (1 - carry),
        a_exponent + b_exponent - BIAS + carry,
        sign=(to_bits(narrow) ^ to_bits(x)) & SIGN,
        zero=(a == 0) | (b == 0),
        infinite=(a == INFINITY) | (b == INFINITY),
        nan=(a > INFINITY) | (b > INFINITY),
    )


def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """`x / y`."""
    a, b = magnitude(x), magnitude(y)
    (a_significand, a_exponent), (b_significand, b_exponent) = _split(a), _split(b)
    borrow = (a_significand < b_significand).astype(jnp.int32)
    quotient, remainder = _long_division(a_significand << borrow, b_significand)
    return _join(
        (quotient << (_GUARD_BITS - 1)) | (remainder != 0).astype(jnp.int32),
        a_exponent - b_exponent + BIAS - borrow,
        sign=(to_bits(x) ^ to_bits(y)) & SIGN,
        zero=(a == 0) | (b == INFINITY),
        infinite=(a == INFINITY) | (b == 0),
        nan=(a > INFINITY) | (b > INFINITY),
    )


def _long_division(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`divmod(a << 24, b)`. A float estimate leaves a remainder that fits int32, so wrapping products find it."""
    inverse = 1.0 / b.astype(jnp.float32)
    quotient = (a.astype(jnp.float32) * inverse * 2.0**24).astype(jnp.int32)
    remainder = (a << 24) - quotient * b
    correction = jnp.floor(remainder.astype(jnp.float32) * inverse).astype(jnp.int32)
    quotient, remainder = quotient + correction, remainder - correction * b
    correction = (remainder >= b).astype(jnp.int32) - (remainder < 0).astype(jnp.int32)
    return quotient + correction, remainder - correction * b


def _split(bits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A magnitude's 24-bit significand and biased exponent, with subnormals normalized."""
    subnormal = bits < SMALLEST_NORMAL
    normal = jnp.where(subnormal, to_bits(bits.astype(jnp.float32)), bits)
    exponent = normal >> FRACTION_BITS
    return (normal & FRACTION) | SMALLEST_NORMAL, jnp.where(subnormal, exponent - 149, exponent)


def _join(
    significand: jax.Array,
    exponent: jax.Array,
    *,
    sign: jax.Array,
    zero: jax.Array,
    infinite: jax.Array,
    nan: jax.Array,
) -> jax.Array:
    """Rounds away the guard bits. A result that is both zero and infinite, as 0/0 is, is NaN."""
    rounded = shift_to_nearest_even(significand, _GUARD_BITS + jnp.clip(1 - exponent, 0, 25))
    bits = ((jnp.clip(exponent, 1, 254) - 1) << FRACTION_BITS) + rounded
    bits = jnp.where(zero, 0, jnp.where(infinite | (exponent > 254), INFINITY, bits))
    return from_bits(jnp.where(nan | (zero & infinite), NAN, bits | sign))
