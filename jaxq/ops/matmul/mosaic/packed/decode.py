"""PTX that turns codes and their scales into pairs of bf16 or f16, exactly."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxq.formats.bits import bits_of
from jaxq.formats.dtypes import BF16, E2M1, E4M3, E5M2, F16, F32, largest
from jaxq.formats.elements import ELEMENTS
from jaxq.formats.format import Format
from jaxq.gpu.mosaic import ptx

REGISTERS = ".reg .b32 halves; .reg .b16 half<2>; .reg .f32 wide<2>;"


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Of one format, into the type of x. In f16, E8M0 and f32 block scales must not pass `2**headroom`."""

    format: Format
    dtype: np.dtype

    @property
    def scales_values(self) -> bool:
        """Whether block scales go into the values, which hold the product. f32 ones are applied to sums."""
        return self.format.scale_dtype != F32

    @property
    def unit(self) -> float:
        return DECODERS[self.format.element].units.get(self.dtype, 1.0)

    @property
    def sum_gain(self) -> float:
        """What the sums must be multiplied by: the part of the unit that neither values nor scales make up for."""
        if self.format.scale_dtype == E4M3:
            return self.unit / self._scale_gain
        return self.unit if self.dtype == F16 else 1.0

    @property
    def headroom(self) -> int:
        return _room(max(1.0, ELEMENTS[self.format.element].largest / self.unit), self.dtype)

    def pair(self, target: str, source: str, position: int) -> str:
        """Two codes: the bytes in half 0 or 1 of `source`, or else nibble 0 or 1 of each half."""
        return DECODERS[self.format.element].pair(self, target, source, position)

    def multiply(self, target: str, factors: str) -> str:
        return f"mul.rn.{ptx.NAMES[self.dtype]}x2 {target}, {target}, {factors};"

    def scale(self, target: str, scales: str, half: int) -> str:
        """Multiplies both values by one of a pair of scales."""
        spread = f"mov.b32 {{half0, half1}}, {scales}; mov.b32 halves, {{half{half}, half{half}}};"
        return spread + self.multiply(target, "halves")

    def pair_of_scales(self, two_bytes: jax.Array) -> jax.Array:
        if self.format.scale_dtype == E4M3:
            gain = f"0f{bits_of(self._scale_gain):08X}"
            code = _widen("$bytes", 0, E4M3) + f"mul.f32 wide0, wide0, {gain}; mul.f32 wide1, wide1, {gain};"
            code += self.narrow("$result")
        else:  # Byte 0 is a subnormal. Byte 255 comes out as infinity, which the product with zero makes NaN.
            code = """
            .reg .b32 least, zero; mov.b32 least, 0x00400040; mov.b32 zero, 0;
            prmt.b32 halves, $bytes, 0, 0x4140; shl.b32 halves, halves, 7;
            max.bf16x2 halves, halves, least; fma.rn.bf16x2 $result, halves, zero, halves;"""
            code += self.from_bf16("$result")
        return ptx.scalar(REGISTERS + code, bytes=two_bytes)

    def narrow(self, target: str) -> str:
        """`wide0` and `wide1` as a pair."""
        if self.dtype == BF16:
            return f"prmt.b32 {target}, wide0, wide1, 0x7632;"
        return f"cvt.rn.f16x2.f32 {target}, wide1, wide0;"

    def from_bf16(self, pair: str) -> str:
        if self.dtype == BF16:
            return ""
        return f"shl.b32 wide0, {pair}, 16; and.b32 wide1, {pair}, 0xFFFF0000;" + self.narrow(pair)

    @property
    def _scale_gain(self) -> float:
        """As much of the unit as an E4M3 scale has room for."""
        return min(self.unit, 2.0 ** _room(largest(E4M3), self.dtype))


class Decoding(NamedTuple):
    """How an element type is decoded.

    Attributes:
        pair: As the method of that name.
        units: A code's bits, put in their places in one of these types, are its value divided by this.
    """

    pair: Callable[[Decoder, str, str, int], str]
    units: Mapping[np.dtype, float] = {}


def f32_scale(bits: jax.Array) -> jax.Array:
    """NaN where it is not finite."""
    code = ".reg .f32 value; mov.b32 value, $bits; fma.rn.f32 $result, value, 0f00000000, value;"
    return ptx.scalar(code, F32, bits=bits)


def _room(value: float, dtype: np.dtype) -> int:
    """How often it can be doubled."""
    return math.floor(math.log2(largest(dtype) / value))


def _to_f16(target: str, source: str, half: int, dtype: np.dtype) -> str:
    return f"mov.b32 {{half0, half1}}, {source}; cvt.rn.f16x2.{ptx.NAMES[dtype]}x2 {target}, half{half};"


def _widen(source: str, half: int, dtype: np.dtype) -> str:
    to_f32 = "mov.b32 {half0, half1}, halves; cvt.f32.f16 wide0, half0; cvt.f32.f16 wide1, half1;"
    return _to_f16("halves", source, half, dtype) + to_f32


def _fp8_pair(decoder: Decoder, target: str, source: str, half: int) -> str:
    """Shifting their bits would be as fast, but would make NaN finite."""
    if decoder.dtype == F16:
        return _to_f16(target, source, half, decoder.format.element)
    return _widen(source, half, decoder.format.element) + decoder.narrow(target)


def _e2m1_pair(decoder: Decoder, target: str, source: str, nibble: int) -> str:
    """Products put a nibble's sign and its other bits in their places. In bf16 one does, since they are far apart."""
    shift = 4 * nibble
    if decoder.dtype == F16:
        return (
            f"and.b32 halves, {source}, {0x00080008 << shift}; and.b32 {target}, {source}, {0x00070007 << shift}; "
            f"mul.lo.u32 {target}, {target}, {0x200 >> shift}; "
            f"mad.lo.u32 {target}, halves, {0x1000 >> shift}, {target};"
        )
    code = (
        f"and.b32 {target}, {source}, {0x000F000F << shift}; mul.lo.u32 {target}, {target}, {0x1040 >> shift}; "
        f"and.b32 {target}, {target}, 0x81C081C0;"
    )
    units = f"mov.b32 halves, {(bits_of(decoder.unit) >> 16) * 0x10001};"
    return code + (units + decoder.multiply(target, "halves") if decoder.sum_gain == 1 else "")


DECODERS = {
    E4M3: Decoding(_fp8_pair),
    E5M2: Decoding(_fp8_pair),
    E2M1: Decoding(_e2m1_pair, {BF16: 2.0**126, F16: 2.0**14}),
}
