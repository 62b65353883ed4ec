"""The packed product on `wgmma`, which reads x from shared memory by itself.

A warpgroup has 64 rows of w. For each 16 of K, a thread holds two pairs of values from each of two of those rows.
Of the sums it holds, for each 8 rows of x, two of them by the same two rows of w.

An f32 scale would round in bf16, and the registers have no room for a second accumulator. So its power of two goes into
the values, and the sums are kept divided by the rest of it, which is between 1 and 2. That divisor follows the sums.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.dtypes import E2M1, F32
from jaxq.gpu.mosaic import ptx as assembly
from jaxq.gpu.mosaic.indices import divide, split
from jaxq.gpu.mosaic.scheduler import Place
from jaxq.gpu.mosaic.tiling import CHUNK, SLAB, Tiling
from jaxq.ops.matmul.mosaic.packed import decode
from jaxq.ops.matmul.mosaic.packed.mainloop import PIECE, QUAD, Share, corner

_INSTRUCTION_BYTES = 32  # Of a row of x, in one `wgmma`.


class ManyRows(Share):
    _instruction = "k16.f32.bf16.bf16 {operands}, 1, 1, 1, 0;"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._slab, self._part = split(self.group, self.tile.splits)
        self._depth = self.tile.k // self.tile.splits
        self._has_divisors = self.w.block_scales is not None and not decode.scales_values(self.format)
        self._x_bytes = self.ring.x.dtype.itemsize
        self._per_register = 4 // self._x_bytes
        quad, self._lane = split(assembly.thread_index(), QUAD)
        # Neighbouring rows make neighbouring outputs. Half of a warp takes them in reverse, to spread over the banks.
        self._left, self._swapped = self._slab * SLAB + 2 * quad, (quad >> 2) & 1
        self.rows = self.outputs = self._left + self._swapped, self._left + 1 - self._swapped

    @classmethod
    def scratch_types(cls, tile: Tiling) -> tuple[Any, ...]:
        """Where the second of two warpgroups on a slab leaves its sums, with barriers for "written" and "read"."""
        barrier = plgpu.Barrier(num_barriers=tile.n // SLAB)
        sums = plgpu.SMEM((tile.n // SLAB, SLAB * tile.m), cls.sum_dtype)
        return (sums, barrier, barrier) if tile.splits == 2 else ()

    def zeros(self) -> jax.Array:
        return assembly.zeros(self.tile.m // 2 + 2 * self._has_divisors, self.sum_dtype)

    def load_scales(self, starts: Any, step: jax.Array) -> Any:
        """The threads of a quad share out one-byte scales."""
        ref, width = self.w.block_scales, self.format.block[1]
        if width is None:
            return []
        first, count = divide(step * self.tile.k + self._part * self._depth, width), pl.cdiv(self._depth, width)
        offsets = range(count) if self._has_divisors else [self._lane + index for index in range(0, count, QUAD)]
        blocks = [jnp.minimum(first + offset, ref.shape[2] - 1) for offset in offsets]
        return [[assembly.load_bits(ref, start + block) for start in starts] for block in blocks]

    def decode_scales(self, loaded: Any) -> Any:
        if not self._has_divisors:
            pairs = [decode.pair_of_scales(first + second * 256, self.format) for first, second in loaded]
            return {f"scales{index}": pair for index, pair in enumerate(pairs)}
        return {
            f"scale{block}_{row}": decode.f32_scale(bits)
            for block, pair in enumerate(loaded)
            for row, bits in enumerate(pair)
        }

    def multiply(self, sums: jax.Array, slot: jax.Array, scales: Any) -> jax.Array:
        start = self._part * self._depth
        byte = divide(start + self._per_register * self._lane, self.w.codes_per_byte)
        w = {f"w{index}": self._address(self.ring.w, slot, row, byte) for index, row in enumerate(self.rows)}
        x = self._address(self.ring.x, slot, 0, start * self._x_bytes)
        return assembly.run(self._multiply(), {"sums": sums}, sums=sums, x=x, **w, **scales)[0]

    def finish(self, out: Any, sums: jax.Array, place: Place, turn: jax.Array, factors: Any) -> None:
        if self._has_divisors:
            count = self.tile.m // 2
            code = "".join(f"mul.rn.f32 $whole[{i}], $sums[{i}], $sums[{count + i // 2 % 2}];" for i in range(count))
            (sums,) = assembly.run(code, {"whole": jax.ShapeDtypeStruct((SLAB * self.tile.m,), F32)}, sums=sums)
        if not self.scratch:
            self._store(out, sums, place, factors)
            return
        parts, written, read = self.scratch

        @pl.when(self._part > 0)
        def _() -> None:
            pl.when(turn > 0)(lambda: plgpu.barrier_wait(read.at[self._slab]))
            parts[self._slab] = sums
            plgpu.barrier_arrive(written.at[self._slab])

        @pl.when(self._part == 0)
        def _() -> None:
            plgpu.barrier_wait(written.at[self._slab])
            total = sums + parts[self._slab]
            plgpu.barrier_arrive(read.at[self._slab])
            self._store(out, total, place, factors)

    def _multiply(self) -> str:
        sums = assembly.vector_of(f"$sums[{index}]" for index in range(self.tile.m // 2))
        lines = [decode.REGISTERS, f".reg .b32 a<{self._depth // 4}>, address, scales; .reg .b64 descriptor;"]
        for top in range(0, self._depth, CHUNK):
            columns = range(top, min(top + CHUNK, self._depth), _INSTRUCTION_BYTES // self._x_bytes)
            lines += map(self._load, columns)
            if self._has_divisors:
                lines.append(self._change_divisors(top // CHUNK))
            for column in columns:
                piece, offset = divmod(column * self._x_bytes, PIECE)
                operands = f"{sums}, {assembly.vector_of(self._operand(column))}, descriptor"
                lines += [
                    self._decode(column),
                    assembly.descriptor("descriptor", "$x", piece * self.tile.m * PIECE + offset),
                    f"wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n{self.tile.m}"
                    + self._instruction.format(operands=operands),
                    "wgmma.commit_group.sync.aligned;",
                ]
            lines.append("wgmma.wait_group.sync.aligned 0;")
        return "\n".join(lines)

    def _change_divisors(self, block: int) -> str:
        """Also leaves the signs and powers of two in `scales`, and NaN where a scale is NaN."""
        count = self.tile.m // 2
        lines = [
            "{ .reg .b32 divisor, ratio<2>; .reg .pred differs<2>, any;",
            f"prmt.b32 scales, $scale{block}_0, $scale{block}_1, 0x7632; and.b32 scales, scales, 0xFF80FF80;",
            "mov.b32 divisor, 0; fma.rn.bf16x2 scales, scales, divisor, scales;",
        ]
        for row in (0, 1):
            old = f"$sums[{count + row}]"
            lines.append(
                f"and.b32 divisor, $scale{block}_{row}, 0x007FFFFF; or.b32 divisor, divisor, 0x3F800000; "
                f"setp.ne.f32 differs{row}, {old}, divisor; mov.f32 ratio{row}, 1.0; "
                f"@differs{row} div.approx.ftz.f32 ratio{row}, {old}, divisor; mov.b32 {old}, divisor;"
            )
        lines.append("or.pred any, differs0, differs1; vote.sync.any.pred any, any, -1; @!any bra.uni unchanged;")
        lines += [f"mul.rn.f32 $sums[{i}], $sums[{i}], ratio{i // 2 % 2};" for i in range(count)]
        return "\n".join([*lines, "unchanged: }"])

    def _load(self, column: int) -> str:
        (*_, rows, width), per_byte = self.ring.w.shape, self.w.codes_per_byte
        lines, bits = [], 8 * self._per_register // per_byte
        for index, a in enumerate(self._operand(column)):
            piece, byte = divmod((column + index // 2 * QUAD * self._per_register) // per_byte, width)
            lines.append(
                f"xor.b32 address, $w{index % 2}, {byte & -16}; "
                f"ld.shared.u{bits} {a}, [address + {piece * rows * width + byte % 16}];"
            )
        return "\n".join(lines)

    def _decode(self, column: int) -> str:
        format, lines = self.format, []
        width = format.block[1]
        if width and column % width == 0 and not self._has_divisors:
            number, owner = divmod(column // width, QUAD)
            lines.append(f"shfl.sync.idx.b32 scales, $scales{number}, {owner}, 0x1C1F, -1;")  # Within the quad.
        for index, a in enumerate(self._operand(column)):
            if format.element == E2M1:  # The product gives each nibble of the byte a half.
                lines.append(f"mul.lo.u32 {a}, {a}, 0x1001;" + decode.nibbles(a, a, 0, format))
            else:
                lines.append(decode.fp8(a, a, 0, format.element))
            if width:
                lines.append(decode.scale(a, "scales", index % 2))
        return "\n".join(lines)

    def _store(self, out: Any, sums: jax.Array, place: Place, factors: Any) -> None:
        where = self._corner(out, place, 2 * self._lane, self._left)
        code = self._store_pairs(out)
        assembly.run(code, {}, sums=sums, swapped=self._swapped, **where, **self._factor_arguments(factors))

    def _operand(self, column: int) -> list[str]:
        """The registers of one `wgmma`: both rows at this column, and both half of its K further on."""
        return [f"a{column // (2 * self._per_register) + index}" for index in range(4)]

    def _store_pairs(self, out: Any) -> str:
        (start, row_bytes), dtype = corner(out), out.dtype
        rows = [eight + one for eight in range(0, self.tile.m, 8) for one in (0, 1)]
        lines = [
            start + ".reg .pred swapped; .reg .f32 y<2>, low, high; .reg .b32 pair; setp.ne.s32 swapped, $swapped, 0;",
            self._prepare_rows(rows),
        ]
        for row in rows:
            first = row // 8 * 4 + row % 2
            lines += [
                *(self._result(f"y{output}", f"$sums[{first + 2 * output}]", output, row) for output in (0, 1)),
                "selp.f32 low, y1, y0, swapped; selp.f32 high, y0, y1, swapped;",
                f"setp.gt.s32 inside, $count, {row}; add.s64 address, corner, {row * row_bytes};",
                "@inside st.global.v2.f32 [address], {low, high};"
                if dtype == F32
                else f"cvt.rn.{assembly.NAMES[dtype]}x2.f32 pair, high, low; @inside st.global.b32 [address], pair;",
            ]
        return "\n".join(lines)
