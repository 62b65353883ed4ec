"""The packed product on `wgmma`, transposed: decoded w is the A operand, in registers, and x is B.

A warpgroup has 64 rows of w. So in the accumulator, a thread's two rows are w's, and its columns are x's rows.

A wide scale would round in 16 bits, and the registers have no room for a second accumulator. So its power of two goes
into the values, and the sums are kept divided by the rest of it, between 1 and 2. That divisor follows the sums.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.epilogue import Epilogue, Fragment
from jaxq.gpu.mosaic.fragments import (
    QUAD,
    SWIZZLE_BYTES,
    accumulator_columns,
    accumulator_index,
    descriptor,
    swizzled_address,
)
from jaxq.gpu.mosaic.indices import divide, split
from jaxq.gpu.mosaic.pipeline import Turn
from jaxq.gpu.mosaic.scheduler import TileScheduler
from jaxq.gpu.mosaic.tiling import K_BLOCK, WGMMA_M
from jaxq.ops.matmul.mosaic.packed import decode
from jaxq.ops.matmul.mosaic.packed.mainloop import Mainloop, Scales
from jaxq.ops.matmul.product import Product

_INSTRUCTION_BYTES = 32  # Of a row of x, in one `wgmma`.


class WgmmaMainloop(Mainloop):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._band, self._slice = split(self.warpgroup, self.tile.k_slices)
        self._depth = self.tile.k // self.tile.k_slices
        self._has_divisors = self.w.block_scales is not None and not self.decoder.scales_values
        self._x_bytes = self.x_smem.dtype.itemsize
        self._per_register = 4 // self._x_bytes
        quad, self._in_quad = split(ptx.thread_index(), QUAD)
        # Neighbouring rows make neighbouring results. Half of a warp takes them in reverse, to spread over the banks.
        left, self._swapped = self._band * WGMMA_M + 2 * quad, (quad >> 2) & 1
        self.w_rows = left + self._swapped, left + 1 - self._swapped
        self.fragment = Fragment(2 * self._in_quad, left, accumulator_columns(self.tile.m), (0, 1))

    @classmethod
    def scratch_types(cls, scheduler: TileScheduler, product: Product, out_dtype: np.dtype) -> tuple[PyTree, ...]:
        """Where the second of two warpgroups on the same rows leaves its sums; barriers for "written" and "read"."""
        tile = scheduler.tile
        barrier = plgpu.Barrier(num_barriers=tile.n // WGMMA_M)
        sums = plgpu.SMEM((tile.n // WGMMA_M, WGMMA_M * tile.m), cls.sum_dtype)
        return (sums, barrier, barrier) if tile.k_slices == 2 else ()

    def load_scales(self, starts: list[jax.Array], k: jax.Array) -> list[jax.Array]:
        """Both rows', block by block. The threads of a quad share out one-byte scales."""
        if not starts:
            return []
        scales_gmem, width = self.w.block_scales, self.format.block[1] or 1
        first, count = divide(k * self.tile.k + self._slice * self._depth, width), pl.cdiv(self._depth, width)
        offsets = range(count) if self._has_divisors else [self._in_quad + index for index in range(0, count, QUAD)]
        blocks = [jnp.minimum(first + offset, scales_gmem.shape[2] - 1) for offset in offsets]
        return [ptx.load_bits(scales_gmem, start + block) for block in blocks for start in starts]

    def decode_scales(self, loaded: list[jax.Array]) -> Scales:
        if self._has_divisors:
            values = (decode.f32_scale(bits, self.format.scale_dtype) for bits in loaded)
            return {f"scale{index // 2}_{index % 2}": value for index, value in enumerate(values)}
        pairs = [first + second * 256 for first, second in zip(loaded[::2], loaded[1::2], strict=True)]
        return {f"scales{index}": self.decoder.pair_of_scales(pair) for index, pair in enumerate(pairs)}

    def zeros(self) -> jax.Array:
        return ptx.zeros(self.tile.m // 2 + 2 * self._has_divisors, self.sum_dtype)

    def multiply(self, sums: jax.Array, stage: jax.Array, k: jax.Array, scales: Scales) -> jax.Array:
        start = self._slice * self._depth
        w = {f"w{index}": address for index, address in enumerate(self._w_addresses(stage, start))}
        x = swizzled_address(self.x_smem, stage, 0, start * self._x_bytes)
        return ptx.run(self._multiply(), {"sums": sums}, sums=sums, x=x, **w, **scales)[0]

    def finish(self, sums: jax.Array, turn: Turn, epilogue: Epilogue) -> None:
        if self._has_divisors:
            count = self.tile.m // 2
            code = "".join(f"mul.rn.f32 $whole[{i}], $sums[{i}], $sums[{count + i // 2 % 2}];" for i in range(count))
            (sums,) = ptx.run(code, {"whole": ptx.fragment_like(count, self.sum_dtype)}, sums=sums)
        if not self.scratch:
            epilogue.store(self._by_row(sums), turn.work)
            return
        sums_smem, written, read = self.scratch

        @pl.when(self._slice > 0)
        def _() -> None:
            pl.when(turn.number > 0)(lambda: plgpu.barrier_wait(read.at[self._band]))
            sums_smem[self._band] = sums
            plgpu.barrier_arrive(written.at[self._band])

        @pl.when(self._slice == 0)
        def _() -> None:
            plgpu.barrier_wait(written.at[self._band])
            total = sums + sums_smem[self._band]
            plgpu.barrier_arrive(read.at[self._band])
            epilogue.store(self._by_row(total), turn.work)

    def _by_row(self, sums: jax.Array) -> jax.Array:
        """In the order of `fragment`."""
        straight, swapped = (
            ptx.take([sums], [accumulator_index(half, row) for row in self.fragment.rows for half in halves])
            for halves in ((0, 1), (1, 0))
        )
        return jnp.where(jnp.broadcast_to(self._swapped, straight.shape) == 0, straight, swapped)

    def _w_addresses(self, stage: jax.Array, start: jax.Array) -> list[jax.Array]:
        """Of this thread's first codes, in a slice of K from `start`."""
        byte = divide(start + self._per_register * self._in_quad, int(self.w.codes_per_byte))
        return [swizzled_address(self.w_smem, stage, row, byte) for row in self.w_rows]

    def _instruction(self, operands: str) -> str:
        name = ptx.NAMES[self.x_smem.dtype]
        return f"k16.f32.{name}.{name} {operands}, 1, 1, 1, 0;"

    def _multiply(self) -> str:
        sums = ptx.vector_of(f"$sums[{index}]" for index in range(self.tile.m // 2))
        lines = [decode.REGISTERS, f".reg .b32 a<{self._depth // 4}>, address, scales; .reg .b64 descriptor;"]
        width = (self._has_divisors and self.format.block[1]) or K_BLOCK
        for top in range(0, self._depth, width):
            columns = range(top, min(top + width, self._depth), _INSTRUCTION_BYTES // self._x_bytes)
            lines += map(self._load, columns)
            if self._has_divisors:
                lines.append(self._change_divisors(top // width))
            for column in columns:
                span, offset = divmod(column * self._x_bytes, SWIZZLE_BYTES)
                operands = f"{sums}, {ptx.vector_of(self._operand(column))}, descriptor"
                lines += [
                    self._decode(column),
                    descriptor("descriptor", "$x", span * self.tile.m * SWIZZLE_BYTES + offset),
                    f"wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n{self.tile.m}"
                    + self._instruction(operands),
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
            self.decoder.from_bf16("scales"),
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
        (*_, rows, width), per_byte = self.w_smem.shape, int(self.w.codes_per_byte)
        lines, bits = [], 8 * self._per_register // per_byte
        for index, a in enumerate(self._operand(column)):
            span, byte = divmod((column + index // 2 * QUAD * self._per_register) // per_byte, width)
            lines.append(
                f"xor.b32 address, $w{index % 2}, {byte & -16}; "
                f"ld.shared.u{bits} {a}, [address + {span * rows * width + byte % 16}];"
            )
        return "\n".join(lines)

    def _decode(self, column: int) -> str:
        format, lines = self.format, []
        width = format.block[1]
        if width and column % width == 0 and not self._has_divisors:
            number, owner = divmod(column // width, QUAD)
            lines.append(f"shfl.sync.idx.b32 scales, $scales{number}, {owner}, 0x1C1F, -1;")  # Within the quad.
        for index, a in enumerate(self._operand(column)):
            spread = f"mul.lo.u32 {a}, {a}, 0x1001;"  # It gives each nibble of the byte a half.
            lines.append((spread if format.codes_per_byte > 1 else "") + self.decoder.pair(a, a, 0))
            if width:
                lines.append(self.decoder.scale(a, "scales", index % 2))
        return "\n".join(lines)

    def _operand(self, column: int) -> list[str]:
        """The registers of one `wgmma`: both rows at this column, and both half of its K further on."""
        return [f"a{column // (2 * self._per_register) + index}" for index in range(4)]
