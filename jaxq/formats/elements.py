"""The table of element types: what a format's codes are, and how they are stored and decoded."""

import dataclasses
import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxq.formats import nibbles, packing
from jaxq.formats.dtypes import E2M1, E2M3, E3M2, E4M3, E5M2, FP8_DTYPES, INT4
from jaxq.formats.minifloat import Range
from jaxq.formats.primitives import Primitives
from jaxq.formats.small_float import SmallFloat

ElementType = np.dtype | SmallFloat


@dataclasses.dataclass(frozen=True)
class Element:
    """One type of code. Unpacked codes are FP8, or else int32.

    Attributes:
        bits: That a stored code takes: 4, 6 or 8.
        range: Its values.
        encode: Unpacked codes, given scaled values, the values themselves, and whether their block is finite.
        decode: The f32 values of unpacked codes.
        codes_dtype: The type in which codes are stored.
        overshoot: How far past the largest value a wide scale puts a block's amax.
        has_nan: Whether `encode` keeps NaN. If not, it saturates.
        has_infinity: Whether stored codes may be infinite.
    """

    bits: int
    range: Range
    encode: Callable[[jax.Array, jax.Array, jax.Array, Primitives], jax.Array]
    decode: Callable[[jax.Array, Primitives], jax.Array]
    codes_dtype: np.dtype = dataclasses.field(default=np.dtype(np.uint8))
    overshoot: float = 0.0
    has_nan: bool = False
    has_infinity: bool = False

    @property
    def largest(self) -> float:
        return self.range.largest

    def pack(self, codes: jax.Array) -> jax.Array:
        return codes if self.codes_dtype in FP8_DTYPES else packing.pack(codes, self.bits)

    def unpack(self, stored: jax.Array) -> jax.Array:
        return stored if self.codes_dtype in FP8_DTYPES else packing.unpack(stored, self.bits)


def _fp8(dtype: np.dtype, *, has_infinity: bool) -> Element:
    return Element(
        bits=8,
        range=Range.of(dtype),
        encode=lambda scaled, _values, _is_finite, primitives: primitives.narrow(scaled, dtype),
        decode=lambda codes, primitives: primitives.widen(codes),
        codes_dtype=dtype,
        has_nan=True,
        has_infinity=has_infinity,
    )


@functools.cache
def _small_float(kind: SmallFloat) -> Element:
    return Element(
        bits=next(bits for bits in (4, 6, 8) if bits >= kind.bits),
        range=kind.range,
        # The sign comes from the value, since an overflowing quotient may be NaN. A spoiled block has none.
        encode=lambda scaled, values, is_finite, _primitives: kind.encode(scaled, values, is_finite),
        decode=lambda codes, _primitives: kind.decode(codes),
    )


ELEMENTS = {
    E4M3: _fp8(E4M3, has_infinity=False),
    E5M2: _fp8(E5M2, has_infinity=True),
    E2M3: _small_float(SmallFloat(2, 3)),
    E3M2: _small_float(SmallFloat(3, 2)),
    E2M1: Element(  # `SmallFloat(2, 1)`, in fewer instructions.
        bits=4,
        range=Range.of(E2M1),
        encode=lambda scaled, values, is_finite, primitives: (
            nibbles.encode_e2m1(scaled, primitives) | nibbles.e2m1_sign(values, keep=is_finite)
        ),
        decode=lambda codes, _primitives: nibbles.decode_e2m1(codes),
    ),
    INT4: Element(
        bits=4,
        range=Range(7.0, least_exponent=3, fraction_bits=3),  # All its values are subnormal, one apart.
        encode=nibbles.encode_int4,
        decode=lambda codes, _primitives: ((codes ^ 8) - 8).astype(jnp.float32),
        overshoot=0.5,  # So that -8 is used too, as compressed-tensors does.
    ),
}


def element_of(kind: ElementType) -> Element:
    return _small_float(kind) if isinstance(kind, SmallFloat) else ELEMENTS[kind]


def element_type(kind: ElementType | DTypeLike) -> ElementType:
    """Of a type, or of its name."""
    if isinstance(kind, SmallFloat):
        return kind
    match = isinstance(kind, str) and re.fullmatch(r"e(\d)m(\d)", kind)
    return SmallFloat(int(match[1]), int(match[2])) if match else np.dtype(kind)
