"""The packed product on the int8 tensor cores: x arrives as levels, and w's codes are looked up in registers.

Sums are exact, and the rows' norms multiply them last.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats import nibbles
from jaxq.formats.bits import bits_of
from jaxq.formats.codebook import Codebook
from jaxq.gpu.mosaic.ptx import I32, vector_of
from jaxq.gpu.mosaic.scheduler import Place
from jaxq.gpu.mosaic.tiling import CHUNK, Tiling
from jaxq.ops.matmul.mosaic.packed import tiles
from jaxq.ops.matmul.mosaic.packed.interpreted import Interpreted
from jaxq.ops.matmul.mosaic.packed.linear import cannot_pack, multiply
from jaxq.ops.matmul.mosaic.packed.mainloop import PIECE, Share
from jaxq.ops.matmul.mosaic.packed.mma import FewRows, load_16_bytes
from jaxq.ops.matmul.mosaic.packed.wgmma import ManyRows
from jaxq.ops.matmul.product import Product, Side
from jaxq.ops.rotated.levels import look_up, select_levels
from jaxq.ops.rotated.reference import Coded, codebook_of, levels_of, with_norms
from jaxq.runtime.device import Device
from jaxq.runtime.shapes import pad_to, round_up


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


def cannot_run(_x: Coded, w: Coded, *_args: Any, device: Device, **_options: Any) -> str | None:
    return cannot_pack(2 * w[0].shape[1], device)


def codebook_linear(
    x: Coded, w: Coded, bias: jax.Array | None, *, out_dtype: np.dtype[Any], device: Device
) -> jax.Array:
    (x_codes, x_norms), (w_codes, w_norms), codebook = x, w, codebook_of(w[0])
    # Code 0 is no zero, so where the copy engine pads w with it, x must have zeros.
    levels = pad_to(levels_of(x_codes, codebook), (len(x_codes), round_up(2 * x_codes.shape[1], CHUNK)))
    sides = Side(levels[None], None, x_norms[None], None), Side(w_codes[None], None, w_norms[None], None, codebook)
    product = Product(*sides, None if bias is None else bias[None], None, 1)
    shares = InterpretedIntegers, FewIntegerRows, ManyIntegerRows
    return multiply(product, shares, tiles.choose(product, device), out_dtype, device)[:, 0]


class InterpretedIntegers(Interpreted):
    sum_dtype = I32

    def _results(self, sums: jax.Array, place: Place, scale: jax.Array, bias: Any, dtype: np.dtype[Any]) -> jax.Array:
        assert self.w.codebook
        rows = place.row + jnp.arange(self.tile.m, dtype=jnp.int32)
        norms = self.product.x.row_scales[...].at[0, rows].get(mode="clip")
        return with_norms(sums, norms[:, None] * scale, bias, self.w.codebook, dtype)

    def _values(self, side: Side, stage: jax.Array, matrix: Any, top: jax.Array, step: jax.Array) -> jax.Array:
        values = jnp.concatenate(list(stage), 1)
        return (select_levels(nibbles.unpack(values), side.codebook) if side.codebook else values).astype(I32)
