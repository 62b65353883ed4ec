"""Floating-point elements of 8 bits or fewer that have no infinity and no NaN, as OCP's FP6 and FP4 have none."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxq.formats import minifloat
from jaxq.formats.bits import SIGN, from_bits, to_bits

_MOST_EXPONENT_BITS, _MOST_FRACTION_BITS = 6, 5


@dataclasses.dataclass(frozen=True)
class SmallFloat:
    """A floating-point type of your own, of 8 bits or fewer, for the codes of a `Format`.

    It has a sign, an exponent with IEEE's bias, and a fraction. It has subnormals, but no infinity and no NaN, as FP6
    and FP4 have none.

    Attributes:
        exponent_bits: From 1 to 6.
        fraction_bits: From 0 to 5, and with the exponent's at most 7.

    Example:
        ```python
        mx_e3m0 = jaxq.Format("mx_e3m0", jaxq.SmallFloat(3, 0), (1, 32), jnp.float8_e8m0fnu, "rceil")
        y = jaxq.fake_quantize(jnp.ones((16, 32)), mx_e3m0)
        ```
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
        """Its name, such as "e3m0", which a `Format` also takes as its element."""
        return f"e{self.exponent_bits}m{self.fraction_bits}"

    @property
    def bits(self) -> int:
        """The bits of one code, with its sign."""
        return 1 + self.exponent_bits + self.fraction_bits

    @property
    def range(self) -> minifloat.Range:
        """Its largest value, the exponent of its smallest normal one, and its fraction bits."""
        least = 2 - 2 ** (self.exponent_bits - 1)
        largest = (2 - 2.0**-self.fraction_bits) * 2.0 ** (least + 2**self.exponent_bits - 2)
        return minifloat.Range(largest, least, self.fraction_bits)

    def encode(self, scaled: jax.Array, signed: jax.Array, keeps_sign: jax.Array) -> jax.Array:
        """Rounds f32 values to int32 codes: to nearest even, and saturating, NaN too.

        Args:
            scaled: The values, divided by their scale. Only their magnitudes count.
            signed: The values whose signs the codes get.
            keeps_sign: Where this is False, a code is positive.
        """
        sign_bit = jnp.where(keeps_sign, jnp.int32(1 << (self.bits - 1)), jnp.int32(0))
        return self.range.nearest(scaled) | ((to_bits(signed) >> 31) & sign_bit)

    def decode(self, codes: jax.Array) -> jax.Array:
        """Returns the f32 values of int32 codes."""
        size = self.range.bits_of(codes & ((1 << (self.bits - 1)) - 1))
        return from_bits(size | ((codes << (32 - self.bits)) & SIGN))
