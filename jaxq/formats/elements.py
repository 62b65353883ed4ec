"""The table of element types: what a format's codes are, and how they are packed and decoded."""

import dataclasses
from collections.abc import Callable

import jax
import ml_dtypes
import numpy as np

from jaxq.formats import nibbles
from jaxq.formats.dtypes import E2M1, E4M3, E5M2, largest
from jaxq.formats.primitives import Primitives


@dataclasses.dataclass(frozen=True)
class Element:
    """One type of code.

    Attributes:
        bits: Of a code.
        codes_dtype: The type in which codes are stored.
        largest: The largest finite value.
        fraction_bits: Of its significand.
        encode: Unpacked codes, given scaled values, the values themselves, and whether their block is finite.
        decode: The f32 values of unpacked codes.
        pack: Unpacked codes, along the last axis, as they are stored.
        unpack: Its inverse.
        has_nan: Whether `encode` keeps NaN. If not, it saturates.
        has_infinity: Whether stored codes may be infinite.
    """

    bits: int
    codes_dtype: np.dtype
    largest: float
    fraction_bits: int
    encode: Callable[[jax.Array, jax.Array, jax.Array, Primitives], jax.Array]
    decode: Callable[[jax.Array, Primitives], jax.Array]
    pack: Callable[[jax.Array], jax.Array] = lambda codes: codes
    unpack: Callable[[jax.Array], jax.Array] = lambda codes: codes
    has_nan: bool = False
    has_infinity: bool = False


def _fp8(dtype: np.dtype, *, has_infinity: bool) -> Element:
    return Element(
        bits=8,
        codes_dtype=dtype,
        largest=largest(dtype),
        fraction_bits=ml_dtypes.finfo(dtype).nmant,
        encode=lambda scaled, _values, _is_finite, primitives: primitives.narrow(scaled, dtype),
        decode=lambda codes, primitives: primitives.widen(codes),
        has_nan=True,
        has_infinity=has_infinity,
    )


ELEMENTS = {
    E4M3: _fp8(E4M3, has_infinity=False),
    E5M2: _fp8(E5M2, has_infinity=True),
    E2M1: Element(
        bits=4,
        codes_dtype=np.dtype(np.uint8),
        largest=6.0,
        fraction_bits=1,
        # The sign comes from the value, since an overflowing quotient may be NaN. A spoiled block has none.
        encode=lambda scaled, values, is_finite, primitives: (
            nibbles.encode_e2m1(scaled, primitives) | nibbles.e2m1_sign(values, keep=is_finite)
        ),
        decode=lambda codes, _primitives: nibbles.decode_e2m1(codes),
        pack=nibbles.pack,
        unpack=nibbles.unpack,
    ),
}
