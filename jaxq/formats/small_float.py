"""Floating-point elements of 8 bits or fewer that have no infinity and no NaN, as OCP's FP6 and FP4 have none."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxq.formats import minifloat
from jaxq.formats.bits import SIGN, from_bits, to_bits

_MOST_EXPONENT_BITS, _MOST_FRACTION_BITS = 6, 5


@dataclasses.dataclass(frozen=True)
class SmallFloat:
    """An element type for a `Format`: a sign, an exponent with IEEE's bias, and a fraction. It has subnormals.

    Example:
        >>> Format("mx_e3m0", SmallFloat(3, 0), (1, 32), jnp.float8_e8m0fnu, "rceil")
    """

    exponent_bits: int
    fraction_bits: int

    def __post_init__(self) -> None:
        are_whole = all(type(each) is int for each in (self.exponent_bits, self.fraction_bits))
        fits = are_whole and 1 <= self.exponent_bits <= _MOST_EXPONENT_BITS and self.bits <= 8
        if not fits or not 0 <= self.fraction_bits <= _MOST_FRACTION_BITS:
            raise ValueError(
                f"the element is {self}; use 1 to {_MOST_EXPONENT_BITS} exponent bits and 0 to {_MOST_FRACTION_BITS} "
                "fraction bits, 7 at most in all"
            )

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return f"e{self.exponent_bits}m{self.fraction_bits}"

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.fraction_bits

    @property
    def range(self) -> minifloat.Range:
        least = 2 - 2 ** (self.exponent_bits - 1)
        largest = (2 - 2.0**-self.fraction_bits) * 2.0 ** (least + 2**self.exponent_bits - 2)
        return minifloat.Range(largest, least, self.fraction_bits)

    def encode(self, scaled: jax.Array, signed: jax.Array, keeps_sign: jax.Array) -> jax.Array:
        """int32 codes: nearest even and saturating, NaN too, with the sign of `signed`."""
        sign_bit = jnp.where(keeps_sign, jnp.int32(1 << (self.bits - 1)), jnp.int32(0))
        return self.range.nearest(scaled) | ((to_bits(signed) >> 31) & sign_bit)

    def decode(self, codes: jax.Array) -> jax.Array:
        size = self.range.bits_of(codes & ((1 << (self.bits - 1)) - 1))
        return from_bits(size | ((codes << (32 - self.bits)) & SIGN))
