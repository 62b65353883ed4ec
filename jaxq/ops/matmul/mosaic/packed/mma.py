"""The packed product on `mma`, for so few rows of x that reading and decoding w is all the work.

Here x passes through registers too, so K can be taken in whatever order decodes fastest: a thread has a run of 32
values in each of its rows. Each warp has 128 of a step's K, so 16 rows of w already keep a core busy.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.dtypes import E2M1, F32
from jaxq.gpu.mosaic import ptx as assembly
from jaxq.gpu.mosaic.indices import divide, split
from jaxq.gpu.mosaic.ptx import THREADS, WARP, vector_of
from jaxq.gpu.mosaic.scheduler import Place
from jaxq.gpu.mosaic.tiling import CHUNK, Tiling
from jaxq.ops.matmul.mosaic.packed import decode
from jaxq.ops.matmul.mosaic.packed.mainloop import PIECE, QUAD, Share, corner

MOST_ROWS = 32
TEAM_DEPTH = CHUNK * THREADS // WARP  # The K that one warpgroup takes in a step.
_RUN = CHUNK // QUAD


class FewRows(Share):
    """A team of one or more warpgroups has some of a tile's rows of w, and all of its K."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._parts, self._height = self.tile.k // CHUNK, _height(self.tile)
        self._team, member = split(self.group, self.tile.k // TEAM_DEPTH)
        self._thread = member * THREADS + assembly.thread_index()
        self._part, lane = split(self._thread, WARP)
        self._quad, self._lane = split(lane, QUAD)
        self._start = self._part * CHUNK + self._lane * _RUN
        top = self._team * self._height
        self.rows = [top + self._quad + offset for offset in range(0, self._height, 8)]
        self.outputs = [top + split(self._thread, self._height)[1]]

    @staticmethod
    def x_rows(tile: Tiling) -> int:
        """Two more shift each piece's swizzle, so that a quad's loads from two pieces meet in no bank."""
        return tile.m + 2

    @classmethod
    def scratch_types(cls, tile: Tiling) -> tuple[Any, ...]:
        """Each warp's sums, in rows that are padded to spread over the banks."""
        return (plgpu.SMEM((tile.warpgroups * THREADS // WARP, tile.m, _height(tile) + 4), cls.sum_dtype),)

    def zeros(self) -> jax.Array:
        return assembly.zeros(self._height * self.tile.m // WARP, self.sum_dtype)

    def load_scales(self, starts: Any, step: jax.Array) -> Any:
        ref, width = self.w.block_scales, self.format.block[1]
        if width is None:
            return []
        count = max(1, _RUN // width)
        block = jnp.minimum(divide(step * self.tile.k + self._start, width), ref.shape[2] - count)
        return [assembly.load_bits(ref, start + block, count) for start in starts]

    def decode_scales(self, loaded: Any) -> Any:
        """A pair is a row's two blocks, or else two rows' one."""
        format = self.format
        if not decode.scales_values(format):
            return {f"scale{row}": decode.f32_scale(bits) for row, bits in enumerate(loaded)}
        if format.block[1] != _RUN // 2:
            loaded = [first + second * 256 for first, second in zip(loaded[::2], loaded[1::2], strict=True)]
        return {f"scales{index}": decode.pair_of_scales(each, format) for index, each in enumerate(loaded)}

    def multiply(self, sums: jax.Array, slot: jax.Array, scales: Any) -> jax.Array:
        x = self._address(self.ring.x, slot, self._quad, self._start * self.ring.x.dtype.itemsize)
        w = self._address(self.ring.w, slot, self.rows[0], divide(self._start, self.w.codes_per_byte))
        return assembly.run(self._multiply(), {"sums": sums}, sums=sums, x=x, w=w, **scales)[0]

    def finish(self, out: Any, sums: jax.Array, place: Place, turn: jax.Array, factors: Any) -> None:
        (row, column), pitch = split(self._thread, self._height), self.scratch[0].shape[-1]

        def address(part: Any, row: jax.Array, column: jax.Array) -> jax.Array:
            index = ((self._team * self._parts + part) * self.tile.m + row) * pitch + column
            return assembly.shared_address(self.scratch[0], ()) + index * F32.itemsize

        assembly.run(
            self._finish(pitch * F32.itemsize, out),
            {},
            sums=sums,
            barrier=assembly.FIRST_BARRIER + self._team,
            own=address(self._part, 2 * self._lane, self._quad),
            all=address(0, row, column),
            **self._corner(out, place, row, self.outputs[0]),
            **self._factor_arguments(factors),
        )

    def _multiply(self) -> str:
        format, eights, rows = self.format, self.tile.m // 8, len(self.rows)
        words, count = _RUN // 4 // format.codes_per_byte, 2 * rows * eights
        in_chunks = format.block[1] is not None and not decode.scales_values(format)
        lines = [
            decode.REGISTERS,
            f".reg .b32 w<{rows * words}>, x<4>, a<8>, b<{4 * eights}>, address; .reg .f32 chunk<{count}>;",
        ]
        for row, word in itertools.product(range(rows), range(0, words, 4)):
            lines.append(load_16_bytes("w", row * words + word, "$w", 4 * word, 8 * row * self.ring.w.shape[-1]))
        for eighth in range(_RUN // 8):
            lines += [self._load_x(eighth, number) for number in range(eights)]
            for row in range(0, rows, 2):
                lines += [self._decode(f"a{2 * pair + i}", row + i, eighth, pair) for pair in range(4) for i in (0, 1)]
                for half, number in itertools.product((0, 1), range(eights)):
                    first = 4 * (row // 2 * eights + number)
                    sums = [f"chunk{index}" if in_chunks else f"$sums[{index}]" for index in range(first, first + 4)]
                    a = [f"a{4 * half + index}" for index in range(4)]
                    b = [f"b{4 * number + 2 * half + index}" for index in range(2)]
                    before = ["0f00000000"] * 4 if in_chunks and eighth == half == 0 else sums
                    operands = ", ".join(map(vector_of, (sums, a, b, before)))
                    lines.append(f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {operands};")
        if in_chunks:
            lines += [
                f"fma.rn.f32 $sums[{index}], chunk{index}, $scale{self._owner(index)[1] // 8}, $sums[{index}];"
                for index in range(count)
            ]
        return "\n".join(lines)

    def _load_x(self, eighth: int, number: int) -> str:
        """Eight values in pairs, as `_decode` pairs those of w."""
        where = "$x", 16 * eighth, 8 * number * PIECE
        if self.format.element != E2M1:
            return load_16_bytes("b", 4 * number, *where)
        return load_16_bytes("x", 0, *where) + "".join(
            f"prmt.b32 b{4 * number + index}, x{index // 2}, x{index // 2 + 2}, {(0x5410, 0x7632)[index % 2]};"
            for index in range(4)
        )

    def _decode(self, target: str, row: int, eighth: int, pair: int) -> str:
        """Of eight FP8 values, neighbours make a pair. Of eight nibbles, those that are four apart do."""
        format = self.format
        if format.element == E2M1:
            code = f"shr.u32 {target}, w{4 * row + eighth}, {pair // 2 * 8};"
            code += decode.nibbles(target, target, pair % 2 * 4, format)
        else:
            code = decode.fp8(target, f"w{8 * row + 2 * eighth + pair // 2}", pair % 2, format.element)
        if not decode.scales_values(format):
            return code
        number, half = (row, eighth // 2) if format.block[1] == _RUN // 2 else divmod(row, 2)
        return code + decode.scale(target, f"$scales{number}", half)

    def _owner(self, index: int) -> tuple[int, int]:
        """How far on from the thread's first are the row of x, and the row of w, of one of its sums."""
        sixteen, eight = divmod(index // 4, self.tile.m // 8)
        return 8 * eight + index % 2, 16 * sixteen + index // 2 % 2 * 8

    def _finish(self, pitch: int, out: Any) -> str:
        """Every warp writes its sums to shared memory. Then each thread adds up some outputs' parts, in order."""
        threads, m = self._parts * WARP, self.tile.m
        (start, row_bytes), dtype = corner(out), out.dtype
        meet, add = f"bar.sync $barrier, {threads};", f"add.{assembly.NAMES[self.sum_dtype]}"
        rows = range(0, m, threads // self._height)
        owners = map(self._owner, range(self._height * m // WARP))
        lines = [
            start + ".reg .b32 y, part; .reg .b16 narrow;",
            self._prepare_rows(rows),
            meet,
            *(f"st.shared.b32 [$own + {x * pitch + 4 * w}], $sums[{i}];" for i, (x, w) in enumerate(owners)),
            meet,
        ]
        for row in rows:
            lines += [
                f"setp.gt.s32 inside, $count, {row}; @inside ld.shared.b32 y, [$all + {row * pitch}];",
                *(
                    f"@inside ld.shared.b32 part, [$all + {(part * m + row) * pitch}]; {add} y, y, part;"
                    for part in range(1, self._parts)
                ),
                self._result("y", "y", 0, row) + f"add.s64 address, corner, {row * row_bytes};",
                "@inside st.global.f32 [address], y;"
                if dtype == F32
                else f"cvt.rn.{assembly.NAMES[dtype]}.f32 narrow, y; @inside st.global.b16 [address], narrow;",
            ]
        return "\n".join(lines)


def _height(tile: Tiling) -> int:
    """A team's rows of w: 16, 32 or 64."""
    return tile.n * (tile.k // TEAM_DEPTH) // tile.warpgroups


def load_16_bytes(name: str, first: int, address: str, within: int, offset: int) -> str:
    """Into four registers, from `within` a swizzled row and `offset` bytes of whole rows further on."""
    registers = vector_of(f"{name}{first + index}" for index in range(4))
    return f"xor.b32 address, {address}, {within}; ld.shared.v4.b32 {registers}, [address + {offset}];"
