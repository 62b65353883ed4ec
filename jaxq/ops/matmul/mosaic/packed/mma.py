"""The packed product on `mma`, for so few rows of x that reading and decoding w is all the work.

w is the A operand. x passes through registers too, so K can be taken in whatever order decodes fastest: a thread has a
run of 32 values in each of its rows. Each warp has a slice of 128 of a stage's K, so 16 rows of w keep an SM busy.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.epilogue import Epilogue, Fragment
from jaxq.gpu.mosaic.fragments import QUAD, SWIZZLE_BYTES, load_16_bytes, swizzled_address
from jaxq.gpu.mosaic.indices import divide, split
from jaxq.gpu.mosaic.pipeline import Turn
from jaxq.gpu.mosaic.ptx import THREADS, WARP, vector_of
from jaxq.gpu.mosaic.scheduler import TileScheduler
from jaxq.gpu.mosaic.tiling import K_BLOCK, Tiling
from jaxq.ops.matmul.mosaic.packed import decode
from jaxq.ops.matmul.mosaic.packed.mainloop import Mainloop, Scales
from jaxq.ops.matmul.product import Product

MOST_ROWS = 32
WARPGROUP_K = K_BLOCK * THREADS // WARP  # The K that one warpgroup takes of a stage.
_RUN = K_BLOCK // QUAD
_SUM_BYTES = 4


class MmaMainloop(Mainloop):
    """A tile's rows of w are cut into bands. Each band has one or more warpgroups, whose warps share out K."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._slices, self._height = self.tile.k // K_BLOCK, _band_height(self.tile)
        self._band, member = split(self.warpgroup, self.tile.k // WARPGROUP_K)
        thread = member * THREADS + ptx.thread_index()
        self._slice, lane = split(thread, WARP)
        self._quad, self._in_quad = split(lane, QUAD)
        self._start = self._slice * K_BLOCK + self._in_quad * _RUN
        top, (row, self._column) = self._band * self._height, split(thread, self._height)
        self.w_rows = [top + self._quad + offset for offset in range(0, self._height, 8)]
        rows = range(0, self.tile.m, self._slices * WARP // self._height)
        self.fragment, self._x_pitch = Fragment(row, top + self._column, rows, [0]), SWIZZLE_BYTES

    @staticmethod
    def x_rows(tile: Tiling) -> int:
        """Two more shift each span's swizzle, so that a quad's loads from two spans meet in no bank."""
        return tile.m + 2

    @classmethod
    def scratch_types(cls, scheduler: TileScheduler, product: Product, out_dtype: np.dtype) -> tuple[PyTree, ...]:
        """Each warp's sums, in rows that are padded to spread over the banks."""
        tile = scheduler.tile
        return (plgpu.SMEM((tile.warpgroups * THREADS // WARP, tile.m, _band_height(tile) + 4), cls.sum_dtype),)

    def load_scales(self, starts: list[jax.Array], k: jax.Array) -> list[jax.Array]:
        if not starts:
            return []
        scales_gmem, width = self.w.block_scales, self.format.block[1] or 1
        count = max(1, _RUN // width)
        block = jnp.minimum(divide(k * self.tile.k + self._start, width), scales_gmem.shape[2] - count)
        return [ptx.load_bits(scales_gmem, start + block, count) for start in starts]

    def decode_scales(self, loaded: list[jax.Array]) -> Scales:
        """A pair is a row's two blocks, or else two rows' one."""
        if not loaded:
            return {}
        if self.decoder.splits_values:
            return {f"scale{row}": bits * 0x10001 for row, bits in enumerate(loaded)}
        if not self.decoder.scales_values:
            return {f"scale{row}": decode.f32_scale(bits, self.format.scale_dtype) for row, bits in enumerate(loaded)}
        if self.format.block[1] != _RUN // 2:
            loaded = [first + second * 256 for first, second in zip(loaded[::2], loaded[1::2], strict=True)]
        return {f"scales{index}": self.decoder.pair_of_scales(each) for index, each in enumerate(loaded)}

    def zeros(self) -> jax.Array:
        return ptx.zeros(self._height * self.tile.m // WARP, self.sum_dtype)

    def multiply(self, sums: jax.Array, stage: jax.Array, k: jax.Array, scales: Scales) -> jax.Array:
        x = self._x_address(stage, k)
        first, is_fp6 = divide(self._start, 8) * self._bits, self._bits == 6
        w = {
            f"w{piece}": swizzled_address(self.w_smem, stage, self.w_rows[0], first + 8 * piece)
            for piece in range(3 if is_fp6 else 1)
        }
        return ptx.run(self._multiply(), {"sums": sums}, sums=sums, x=x, **w, **scales)[0]

    def finish(self, sums: jax.Array, turn: Turn, epilogue: Epilogue) -> None:
        sums_smem = self.scratch[0]
        pitch = sums_smem.shape[-1]

        def address(slice: jax.Array | int, row: jax.Array, column: jax.Array) -> jax.Array:
            index = ((self._band * self._slices + slice) * self.tile.m + row) * pitch + column
            return ptx.shared_address(sums_smem) + index * _SUM_BYTES

        (totals,) = ptx.run(
            self._reduce(pitch * _SUM_BYTES),
            {"totals": ptx.fragment_like(len(self.fragment.rows), self.sum_dtype)},
            sums=sums,
            barrier=ptx.FIRST_BARRIER + self._band,
            own=address(self._slice, 2 * self._in_quad, self._quad),
            all=address(0, self.fragment.row, self._column),
            rows=self.fragment.rows_left(turn.work, self.tile.m),
        )
        epilogue.store(totals, turn.work)

    @property
    def _bits(self) -> int:
        """Of a code. A thread's run has as many words."""
        return int(8 / self.w.codes_per_byte)

    def _x_address(self, stage: jax.Array, k: jax.Array) -> jax.Array:
        return swizzled_address(self.x_smem, stage, self._quad, self._start * self.x_smem.dtype.itemsize)

    def _multiply(self) -> str:
        format, eights, rows = self.format, self.tile.m // 8, len(self.w_rows)
        words, count = self._bits, 2 * rows * eights
        name = ptx.NAMES[self.x_smem.dtype]
        is_promoted = format.block[1] == K_BLOCK and format.has_wide_scales
        lines = [
            decode.REGISTERS,
            f".reg .b32 w<{rows * words}>, x<4>, a<8>, low<8>, b<{4 * eights}>, address; .reg .f32 part<{count}>;",
        ]
        lines += map(self._load_w, range(rows))
        for eighth in range(_RUN // 8):
            lines += [self._load_x(eighth, number) for number in range(eights)]
            for row in range(0, rows, 2):
                lines += [self._decode(2 * pair + i, row + i, eighth, pair) for pair in range(4) for i in (0, 1)]
                parts = ("a", "low") if self.decoder.splits_values else ("a",)
                for part, half, number in itertools.product(parts, (0, 1), range(eights)):
                    first = 4 * (row // 2 * eights + number)
                    sums = [f"part{index}" if is_promoted else f"$sums[{index}]" for index in range(first, first + 4)]
                    a = [f"{part}{4 * half + index}" for index in range(4)]
                    b = [f"b{4 * number + 2 * half + index}" for index in range(2)]
                    before = ["0f00000000"] * 4 if is_promoted and eighth == half == 0 else sums
                    operands = ", ".join(map(vector_of, (sums, a, b, before)))
                    lines.append(f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {operands};")
        if is_promoted:
            lines += [
                f"fma.rn.f32 $sums[{index}], part{index}, $scale{self._owner(index)[1] // 8}, $sums[{index}];"
                for index in range(count)
            ]
        return "\n".join(lines)

    def _load_w(self, row: int) -> str:
        first, offset = row * self._bits, 8 * row * self.w_smem.shape[-1]
        if self._bits != 6:
            return "".join(load_16_bytes("w", first + i, "$w0", 4 * i, offset) for i in range(0, self._bits, 4))
        pieces = ((f"w{first + 2 * piece}, w{first + 2 * piece + 1}", f"$w{piece}") for piece in range(3))
        return "".join(f"ld.shared.v2.b32 {{{words}}}, [{address} + {offset}];" for words, address in pieces)

    def _load_x(self, eighth: int, number: int) -> str:
        """Eight values in pairs, as `_decode` pairs those of w."""
        where = "$x", 16 * eighth, 8 * number * self._x_pitch
        if self._bits != 4:
            return load_16_bytes("b", 4 * number, *where)
        return load_16_bytes("x", 0, *where) + "".join(
            f"prmt.b32 b{4 * number + index}, x{index // 2}, x{index // 2 + 2}, {(0x5410, 0x7632)[index % 2]};"
            for index in range(4)
        )

    def _decode(self, register: int, row: int, eighth: int, pair: int) -> str:
        """Neighbours make a pair, but of eight nibbles, those that are four apart do."""
        format, target = self.format, f"a{register}"
        if self._bits == 6:
            word, shift = divmod(12 * (4 * eighth + pair), 32)
            code = f"shf.r.wrap.b32 {target}, w{6 * row + word}, w{6 * row + min(word + 1, 5)}, {shift};"
            code += self.decoder.pair(target, target, 0)
        elif self._bits == 8:
            code = self.decoder.pair(target, f"w{8 * row + 2 * eighth + pair // 2}", pair % 2)
        else:
            code = f"shr.u32 {target}, w{4 * row + eighth}, {pair // 2 * 8};"
            code += self.decoder.pair(target, target, pair % 2)
        if self.decoder.splits_values:
            return code + self.decoder.split(target, f"low{register}", f"$scale{row}")
        if not self.decoder.scales_values:
            return code
        number, half = (row, eighth // 2) if format.block[1] == _RUN // 2 else divmod(row, 2)
        return code + self.decoder.scale(target, f"$scales{number}", half)

    def _owner(self, index: int) -> tuple[int, int]:
        """How far on from the thread's first are the row of x, and the row of w, of one of its sums."""
        sixteen, eight = divmod(index // 4, self.tile.m // 8)
        return 8 * eight + index % 2, 16 * sixteen + index // 2 % 2 * 8

    def _reduce(self, pitch: int) -> str:
        """Every warp writes its sums to shared memory. Then each thread adds up the slices of its results, in order."""
        m, barrier = self.tile.m, f"bar.sync $barrier, {self._slices * WARP};"
        owners = map(self._owner, range(self._height * m // WARP))
        lines = [
            ".reg .b32 total, part; .reg .pred inside;",
            barrier,
            *(f"st.shared.b32 [$own + {x * pitch + _SUM_BYTES * w}], $sums[{i}];" for i, (x, w) in enumerate(owners)),
            barrier,
        ]
        for index, row in enumerate(self.fragment.rows):
            lines += [
                f"setp.gt.s32 inside, $rows, {row}; @inside ld.shared.b32 total, [$all + {row * pitch}];",
                *(
                    f"@inside ld.shared.b32 part, [$all + {(slice * m + row) * pitch}]; "
                    f"add.{ptx.NAMES[self.sum_dtype]} total, total, part;"
                    for slice in range(1, self._slices)
                ),
                f"mov.b32 $totals[{index}], total;",
            ]
        return "\n".join(lines)


def _band_height(tile: Tiling) -> int:
    """16, 32 or 64."""
    return tile.n * (tile.k // WARPGROUP_K) // tile.warpgroups
