"""1x128 by 128x128 on the FP8 tensor cores. Scales multiply each chunk's sum as it is added into f32.

A warpgroup has one or two slabs of x's rows, and a tile lies within one of w's blocks.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.formats.dtypes import F32
from jaxq.gpu.mosaic import ptx as assembly
from jaxq.gpu.mosaic.indices import divide, split
from jaxq.gpu.mosaic.ptx import NAMES, WARP
from jaxq.gpu.mosaic.scheduler import Place
from jaxq.gpu.mosaic.tiling import CHUNK, SLAB
from jaxq.ops.matmul.mosaic import promotion as fp8_sums
from jaxq.ops.matmul.mosaic.packed import decode
from jaxq.ops.matmul.mosaic.packed.mainloop import QUAD, Share, corner


class Fp8Blocks(Share):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        warp, lane = split(assembly.thread_index(), WARP)
        quad, self._lane = split(lane, QUAD)
        self._top = self.group * self.tile.slabs * SLAB
        self._row = self._top + 16 * warp + quad
        self._offsets = [slab * SLAB + half for slab in range(self.tile.slabs) for half in (0, 8)]
        self.rows, self.outputs = [jnp.int32(0)], []

    def zeros(self) -> jax.Array:
        return fp8_sums.zeros(self.tile)

    def scale_starts(self, place: Place) -> Any:
        _, rows, chunks = self.product.x.block_scales.shape
        x_starts = [jnp.minimum(place.row + self._row + offset, rows - 1) * chunks for offset in self._offsets]
        return super().scale_starts(place)[0], x_starts

    def load_scales(self, starts: Any, step: jax.Array) -> Any:
        (w_start, x_starts), x_ref, count = starts, self.product.x.block_scales, self.tile.k // CHUNK
        chunks = [jnp.minimum(step * count + index, x_ref.shape[2] - 1) for index in range(count)]
        return [
            (
                assembly.load_bits(self.w.block_scales, w_start + chunk),
                [assembly.load_bits(x_ref, start + chunk) for start in x_starts],
            )
            for chunk in chunks
        ]

    def decode_scales(self, loaded: Any) -> Any:
        return {
            f"scale{chunk}_{row}": decode.f32_scale(x) * w
            for chunk, (w, rows) in enumerate((decode.f32_scale(w), rows) for w, rows in loaded)
            for row, x in enumerate(rows)
        }

    def multiply(self, sums: jax.Array, slot: jax.Array, scales: Any) -> jax.Array:
        start = jnp.int32(0)
        x, w = self._address(self.ring.x, slot, self._top, start), self._address(self.ring.w, slot, 0, start)
        elements = [each.element for each in (self.product.x.format, self.format) if each]
        return fp8_sums.add_stage(self.tile, elements, sums, x, w, scales)

    def finish(self, out: Any, sums: jax.Array, place: Place, turn: jax.Array, factors: Any) -> None:
        bias, n = self.product.bias, out.shape[2]
        # With 16-bit results, neighbours swap pairs, so that a quad stores a whole sector.
        is_odd = self._lane & 1
        column = 2 * self._lane if out.dtype == F32 else 8 * is_odd + 4 * divide(self._lane, 2)
        shifts = {}
        if bias is not None:
            first = place.matrix * n
            for eight, one in itertools.product(range(0, self.tile.n, 8), (0, 1)):
                shifts[f"bias{eight + one}"] = first + jnp.minimum(place.column + eight + 2 * self._lane, n - 2) + one
        assembly.run(
            self._store(out),
            {},
            sums=sums,
            odd=is_odd,
            columns=n - place.column - column,
            **self._corner(out, place, self._row, column),
            **{name: assembly.load_f32(bias, index) for name, index in shifts.items()},
        )

    def _store(self, out: Any) -> str:
        (start, row_bytes), size = corner(out), out.dtype.itemsize
        lines = [start, ".reg .pred odd; .reg .f32 y<4>; .reg .b32 pair<2>, other; setp.ne.s32 odd, $odd, 0;"]
        width = 32 // size
        for (row, offset), left in itertools.product(enumerate(self._offsets), range(0, self.tile.n, width)):
            for index in range(width // 4):
                column = left + index // 2 * 8 + index % 2
                total = f"$sums[{row // 2 * self.tile.n // 2 + column // 8 * 4 + row % 2 * 2 + column % 2}]"
                shift = "0f80000000" if self.product.bias is None else f"$bias{column}"
                lines.append(f"add.rn.f32 y{index}, {total}, {shift};")
            lines += [
                f"setp.gt.s32 inside, $count, {offset}; setp.gt.and.s32 inside, $columns, {left}, inside;",
                f"add.s64 address, corner, {offset * row_bytes + left * size};",
                "@inside st.global.v2.f32 [address], {y0, y1};"
                if out.dtype == F32
                else f"""
                cvt.rn.{NAMES[out.dtype]}x2.f32 pair0, y1, y0; cvt.rn.{NAMES[out.dtype]}x2.f32 pair1, y3, y2;
                selp.b32 other, pair0, pair1, odd; shfl.sync.bfly.b32 other, other, 1, 31, -1;
                selp.b32 pair0, other, pair0, odd; selp.b32 pair1, pair1, other, odd;
                @inside st.global.v2.b32 [address], {{pair0, pair1}};""",
            ]
        return "\n".join(lines)
