"""The packed product on the int8 tensor cores: x arrives as levels, and w's codes are looked up in registers.

Sums are exact, and the rows' norms multiply them last.
"""

import itertools

import jax
import numpy as np

from jaxq.formats import packing
from jaxq.formats.codebook import Codebook
from jaxq.gpu.mosaic.fragments import SWIZZLE_BYTES, load_16_bytes
from jaxq.gpu.mosaic.ptx import I32, vector_of
from jaxq.gpu.mosaic.tiling import K_BLOCK, Tiling
from jaxq.ops.matmul.mosaic.packed import tiles
from jaxq.ops.matmul.mosaic.packed.interpreted import InterpretedMainloop
from jaxq.ops.matmul.mosaic.packed.linear import Mainloops, cannot_pack, multiply
from jaxq.ops.matmul.mosaic.packed.mainloop import Mainloop
from jaxq.ops.matmul.mosaic.packed.mma import MmaMainloop
from jaxq.ops.matmul.mosaic.packed.wgmma import WgmmaMainloop
from jaxq.ops.matmul.product import Product, Side
from jaxq.ops.rotated.levels import look_up, select_levels
from jaxq.ops.rotated.reference import Coded, codebook_of, levels_of
from jaxq.runtime.device import Device
from jaxq.runtime.shapes import pad_to, round_up


def cannot_run(_x: Coded, w: Coded, *_args: object, device: Device, **_options: object) -> str | None:
    return cannot_pack(2 * w[0].shape[1], device)


def codebook_linear(x: Coded, w: Coded, bias: jax.Array | None, *, out_dtype: np.dtype, device: Device) -> jax.Array:
    (x_codes, x_norms), (w_codes, w_norms), codebook = x, w, codebook_of(w[0])
    # Code 0 is no zero, so where TMA pads w with it, x must have zeros.
    levels = pad_to(levels_of(x_codes, codebook), (len(x_codes), round_up(2 * x_codes.shape[1], K_BLOCK)))
    sides = Side(levels[None], None, x_norms[None], None), Side(w_codes[None], None, w_norms[None], None, codebook)
    product = Product(*sides, None if bias is None else bias[None], None, 1)
    mainloops = Mainloops(few_rows=_Mma, many_rows=_Wgmma, interpreted=_Interpreted)
    return multiply(product, mainloops, tiles.choose(product, device), out_dtype, device)[:, 0]


class _OnLevels(Mainloop):
    sum_dtype = I32

    @property
    def codebook(self) -> Codebook:
        assert self.w.codebook
        return self.w.codebook

    @property
    def gain(self) -> float:
        return float(self.codebook.step * self.codebook.step)


class _Mma(_OnLevels, MmaMainloop):
    @staticmethod
    def x_rows(tile: Tiling) -> int:
        """A quad's runs lie in one span."""
        return tile.m

    def _multiply(self) -> str:
        """A word of w's codes and two of x's levels make one `mma`."""
        eights, rows = self.tile.m // 8, len(self.w_rows)
        lines = [f".reg .b32 w<{4 * rows}>, a<4>, b<{8 * eights}>, address;"]
        lines += [load_16_bytes("w", 4 * row, "$w0", 0, 8 * row * self.w_smem.shape[-1]) for row in range(rows)]
        for number, half in itertools.product(range(eights), (0, 1)):
            lines.append(load_16_bytes("b", 8 * number + 4 * half, "$x", 16 * half, 8 * number * SWIZZLE_BYTES))
        for word, row in itertools.product(range(4), range(0, rows, 2)):
            lines += [look_up([f"a{i}", f"a{i + 2}"], f"w{4 * (row + i) + word}", self.codebook) for i in (0, 1)]
            for number in range(eights):
                sums = vector_of(f"$sums[{4 * (row // 2 * eights + number) + index}]" for index in range(4))
                b = vector_of(f"b{8 * number + 2 * word + index}" for index in range(2))
                lines.append(
                    f"mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {sums}, {{a0, a1, a2, a3}}, {b}, {sums};"
                )
        return "\n".join(lines)


class _Wgmma(_OnLevels, WgmmaMainloop):
    def _instruction(self, operands: str) -> str:
        return f"k32.s32.s8.s8 {operands}, 1;"

    def _decode(self, column: int) -> str:
        return "\n".join(look_up([a], a, self.codebook) for a in self._operand(column))


class _Interpreted(_OnLevels, InterpretedMainloop):
    def _values(self, side: Side, stored: jax.Array, matrix: jax.Array, top: jax.Array, k: jax.Array) -> jax.Array:
        return (select_levels(packing.unpack(stored), side.codebook) if side.codebook else stored).astype(I32)
