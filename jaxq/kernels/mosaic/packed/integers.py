"""The packed product on the int8 tensor cores: x arrives as levels, and w's codes are looked up in registers.

Sums are exact, and the rows' norms multiply them last.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax

from jaxq.formats.bits import bits_of
from jaxq.formats.codebook import Codebook
from jaxq.kernels.levels import look_up
from jaxq.kernels.mosaic.assembly import I32, vector_of
from jaxq.kernels.mosaic.packed.few_rows import FewRows, load_16_bytes
from jaxq.kernels.mosaic.packed.many_rows import ManyRows
from jaxq.kernels.mosaic.packed.share import PIECE, Share
from jaxq.kernels.mosaic.tiling import Tiling


class Integers(Share):
    sum_dtype = I32

    @property
    def codebook(self) -> Codebook:
        assert self.w.codebook
        return self.w.codebook

    def load_scales(self, starts: Any, step: jax.Array) -> Any:
        return []

    def decode_scales(self, loaded: Any) -> Any:
        return {}

    def _factor_arguments(self, factors: Any) -> dict[str, Any]:
        return super()._factor_arguments(factors) | {"norms": self.product.x.row_scales}

    def _prepare_rows(self, rows: Sequence[int]) -> str:
        last = self.product.x.row_scales.shape[1] - 1
        return ".reg .b64 norms, place; .reg .b32 index; cvta.to.global.u64 norms, $norms;" + "".join(
            f".reg .f32 norm{row}; add.s32 index, $top, {row}; min.s32 index, index, {last}; "
            f"mad.wide.s32 place, index, 4, norms; ld.global.nc.f32 norm{row}, [place];\n"
            for row in rows
        )

    def _result(self, target: str, total: str, output: int, row: int) -> str:
        steps = bits_of(float(self.codebook.step * self.codebook.step))
        return (
            f"{{ .reg .f32 sum, factor; cvt.rn.f32.s32 sum, {total}; mul.rn.f32 factor, norm{row}, $scale{output}; "
            f"mul.rn.f32 factor, factor, 0f{steps:08X}; fma.rn.f32 {target}, sum, factor, $bias{output}; }}"
        )


class FewIntegerRows(Integers, FewRows):
    @staticmethod
    def x_rows(tile: Tiling) -> int:
        """A quad's runs lie in one piece."""
        return tile.m

    def _multiply(self) -> str:
        """A word of w's codes and two of x's levels make one `mma`."""
        eights, rows = self.tile.m // 8, len(self.rows)
        lines = [f".reg .b32 w<{4 * rows}>, a<4>, b<{8 * eights}>, address;"]
        lines += [load_16_bytes("w", 4 * row, "$w", 0, 8 * row * self.ring.w.shape[-1]) for row in range(rows)]
        for number, half in itertools.product(range(eights), (0, 1)):
            lines.append(load_16_bytes("b", 8 * number + 4 * half, "$x", 16 * half, 8 * number * PIECE))
        for word, row in itertools.product(range(4), range(0, rows, 2)):
            lines += [look_up([f"a{i}", f"a{i + 2}"], f"w{4 * (row + i) + word}", self.codebook) for i in (0, 1)]
            for number in range(eights):
                sums = vector_of(f"$sums[{4 * (row // 2 * eights + number) + index}]" for index in range(4))
                b = vector_of(f"b{8 * number + 2 * word + index}" for index in range(2))
                lines.append(
                    f"mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {sums}, {{a0, a1, a2, a3}}, {b}, {sums};"
                )
        return "\n".join(lines)


class ManyIntegerRows(Integers, ManyRows):
    _instruction = "k32.s32.s8.s8 {operands}, 1;"

    def _decode(self, column: int) -> str:
        return "\n".join(look_up([a], a, self.codebook) for a in self._operand(column))
