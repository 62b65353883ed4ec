"""PTX that turns codes and their scales into pairs of bf16, exactly."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxq.formats.bits import bits_of
from jaxq.formats.dtypes import E2M1, E4M3, E5M2, F32
from jaxq.formats.format import Format
from jaxq.gpu.mosaic import ptx

_E2M1_UNIT = 2.0**126
_UNITS = (bits_of(_E2M1_UNIT) >> 16) * 0x10001

REGISTERS = f".reg .b32 unit, halves; .reg .b16 half<2>; .reg .f32 wide<2>; mov.b32 unit, {_UNITS};"


class Decoder(NamedTuple):
    """How an element type is decoded.

    Attributes:
        pair: As the function of that name.
        unit: A code's bits, put in their places in a bf16, are its value divided by this.
    """

    pair: Callable[[str, str, int, Format], str]
    unit: float = 1.0


def pair(target: str, source: str, position: int, format: Format) -> str:
    """Two codes: the bytes in half 0 or 1 of `source`, or else nibble 0 or 1 of each half."""
    return DECODERS[format.element].pair(target, source, position, format)


def sum_gain(format: Format) -> float:
    """What the sums must be multiplied by. An E4M3 scale has room for all of a decoder's unit but this."""
    return 256.0 if DECODERS[format.element].unit > 1 and format.scale_dtype == E4M3 else 1.0


def scales_values(format: Format) -> bool:
    """Whether block scales go into the values, where bf16 holds the product. f32 ones are applied to sums."""
    return format.scale_dtype != F32


def scale(target: str, scales: str, half: int) -> str:
    """Multiplies both values by one of a pair of scales."""
    return (
        f"mov.b32 {{half0, half1}}, {scales}; mov.b32 halves, {{half{half}, half{half}}}; "
        f"mul.rn.bf16x2 {target}, {target}, halves;"
    )


def pair_of_scales(two_bytes: jax.Array, format: Format) -> jax.Array:
    if format.scale_dtype == E4M3:
        gain = bits_of(DECODERS[format.element].unit / sum_gain(format))
        code = f"""{_widen("$bytes", 0, E4M3)}
        mul.f32 wide0, wide0, 0f{gain:08X}; mul.f32 wide1, wide1, 0f{gain:08X};
        prmt.b32 $result, wide0, wide1, 0x7632;"""
    else:  # Byte 0 is a subnormal. Byte 255 comes out as infinity, which the product with zero makes NaN.
        code = """
        .reg .b32 least, zero; mov.b32 least, 0x00400040; mov.b32 zero, 0;
        prmt.b32 halves, $bytes, 0, 0x4140; shl.b32 halves, halves, 7;
        max.bf16x2 halves, halves, least; fma.rn.bf16x2 $result, halves, zero, halves;"""
    return ptx.scalar(REGISTERS + code, bytes=two_bytes)


def f32_scale(bits: jax.Array) -> jax.Array:
    """NaN where it is not finite."""
    code = ".reg .f32 value; mov.b32 value, $bits; fma.rn.f32 $result, value, 0f00000000, value;"
    return ptx.scalar(code, F32, bits=bits)


def _widen(source: str, half: int, dtype: np.dtype) -> str:
    return (
        f"mov.b32 {{half0, half1}}, {source}; cvt.rn.f16x2.{ptx.NAMES[dtype]}x2 halves, half{half}; "
        "mov.b32 {half0, half1}, halves; cvt.f32.f16 wide0, half0; cvt.f32.f16 wide1, half1;"
    )


def _fp8_pair(target: str, source: str, half: int, format: Format) -> str:
    """Shifting their bits would be as fast, but would make NaN finite."""
    return _widen(source, half, format.element) + f"prmt.b32 {target}, wide0, wide1, 0x7632;"


def _e2m1_pair(target: str, source: str, nibble: int, format: Format) -> str:
    """One product puts a nibble's sign and its other bits in their places."""
    shift = 4 * nibble
    code = (
        f"and.b32 {target}, {source}, {0x000F000F << shift}; mul.lo.u32 {target}, {target}, {0x1040 >> shift}; "
        f"and.b32 {target}, {target}, 0x81C081C0;"
    )
    return code + (f"mul.rn.bf16x2 {target}, {target}, unit;" if sum_gain(format) == 1 else "")


DECODERS = {E4M3: Decoder(_fp8_pair), E5M2: Decoder(_fp8_pair), E2M1: Decoder(_e2m1_pair, _E2M1_UNIT)}
