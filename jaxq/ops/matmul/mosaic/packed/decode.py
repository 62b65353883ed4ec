"""PTX that turns codes and their scales into pairs of bf16 or f16, exactly."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np

from jaxq.formats.bits import bits_of
from jaxq.formats.dtypes import BF16, E2M1, E2M3, E3M2, E4M3, E5M2, F16, F32, INT4, largest
from jaxq.formats.elements import ElementType
from jaxq.formats.format import Format
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.tiling import K_BLOCK

REGISTERS = ".reg .b32 halves; .reg .b16 half<2>; .reg .f32 wide<2>;"


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Of one format, into the type of x. In f16, E8M0 and wide block scales must not pass `2**headroom`."""

    format: Format
    dtype: np.dtype

    @property
    def scales_values(self) -> bool:
        """Whether block scales go into the values, which hold the product. Wide ones are applied to sums."""
        return not self.format.has_wide_scales

    @property
    def splits_values(self) -> bool:
        """`mma` sums a K block at once. Under shorter wide scales, a value is two in x's type that add up to it."""
        return self.format.has_wide_scales and (self.format.block[1] or K_BLOCK) < K_BLOCK

    @property
    def suits_mma(self) -> bool:
        return not self.splits_values or self.format.scale_dtype == self.dtype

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
        farthest = math.ceil(self.format.codes.largest + self.format.codes.overshoot)  # INT4 reaches -8.
        return _room(max(1.0, farthest / self.unit), self.dtype)

    def pair(self, target: str, source: str, position: int) -> str:
        """Two codes: the bytes in half 0 or 1 of `source`, nibble 0 or 1 of each half, or its low 12 bits."""
        return DECODERS[self.format.element].pair(self, target, source, position)

    def multiply(self, target: str, factors: str) -> str:
        return f"mul.rn.{ptx.NAMES[self.dtype]}x2 {target}, {target}, {factors};"

    def split(self, high: str, low: str, factors: str) -> str:
        """`multiply`, and what that rounds away."""
        name = ptx.NAMES[self.dtype]
        code = f"mov.b32 halves, {high}; {self.multiply(high, factors)} neg.{name}x2 {low}, {high};"
        return code + f"fma.rn.{name}x2 {low}, halves, {factors}, {low};"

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


def f32_scale(bits: jax.Array, dtype: np.dtype = F32) -> jax.Array:
    """Of a wide scale. NaN where it is not finite."""
    return ptx.scalar("fma.rn.f32 $result, $value, 0f00000000, $value;", F32, value=ptx.as_f32(bits, dtype))


def _room(value: float, dtype: np.dtype) -> int:
    """How often it can be doubled."""
    return math.floor(math.log2(largest(dtype) / value))


def _to_f16(target: str, source: str, half: int, dtype: ElementType) -> str:
    return f"mov.b32 {{half0, half1}}, {source}; cvt.rn.f16x2.{ptx.NAMES[dtype]}x2 {target}, half{half};"


def _widen(source: str, half: int, dtype: ElementType) -> str:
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
    return code + _in_whole_units(decoder, target)


def _fp6_pair(decoder: Decoder, target: str, source: str, _position: int) -> str:
    """As for E2M1 in f16, once each code has a half."""
    shift = ml_dtypes.finfo(decoder.dtype).nmant - decoder.format.codes.range.fraction_bits
    code = (
        f"shl.b32 halves, {source}, 10; prmt.b32 {target}, {source}, halves, 0x7610; "
        f"and.b32 halves, {target}, 0x00200020; and.b32 {target}, {target}, 0x001F001F; "
        f"mul.lo.u32 {target}, {target}, {1 << shift}; mad.lo.u32 {target}, halves, 0x400, {target};"
    )
    return code + _in_whole_units(decoder, target)


def _int4_pair(decoder: Decoder, target: str, source: str, nibble: int) -> str:
    """With its top bit flipped, a nibble is its value plus 8. It goes where a float's last bit is worth one."""
    offset = int(np.array(2 ** ml_dtypes.finfo(decoder.dtype).nmant + 8, decoder.dtype).view(np.uint16)) * 0x10001
    return (
        f"shr.u32 {target}, {source}, {4 * nibble}; mov.b32 halves, {offset}; "
        f"lop3.b32 {target}, {target}, 0x000F000F, halves, 0x6A; "  # (a & b) ^ c
        f"sub.rn.{ptx.NAMES[decoder.dtype]}x2 {target}, {target}, halves;"
    )


def _in_whole_units(decoder: Decoder, target: str) -> str:
    """Unless the sums make up for the unit."""
    units = f"mov.b32 halves, {(bits_of(decoder.unit) >> 16) * 0x10001};"
    return units + decoder.multiply(target, "halves") if decoder.sum_gain == 1 else ""


DECODERS: dict[ElementType, Decoding] = {
    E4M3: Decoding(_fp8_pair),
    E5M2: Decoding(_fp8_pair),
    E2M3: Decoding(_fp6_pair, {BF16: 2.0**126, F16: 2.0**14}),
    E3M2: Decoding(_fp6_pair, {BF16: 2.0**124, F16: 2.0**12}),
    INT4: Decoding(_int4_pair),
    E2M1: Decoding(_e2m1_pair, {BF16: 2.0**126, F16: 2.0**14}),
}
