"""1x128 by 128x128 on the FP8 tensor cores. Scales multiply each K block's sum as it is promoted to f32.

Warpgroups share out x's rows, and a tile lies within one of w's blocks.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax

from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.epilogue import Epilogue, Fragment
from jaxq.gpu.mosaic.epilogue.tma import TmaEpilogue
from jaxq.gpu.mosaic.fragments import QUAD, accumulator_columns, accumulator_index, swizzled_address
from jaxq.gpu.mosaic.indices import split
from jaxq.gpu.mosaic.pipeline import Turn
from jaxq.gpu.mosaic.scheduler import TileScheduler, WorkTile
from jaxq.gpu.mosaic.tiling import K_BLOCK, WGMMA_M, Tiling
from jaxq.ops.matmul.mosaic import promotion
from jaxq.ops.matmul.mosaic.packed import decode
from jaxq.ops.matmul.mosaic.packed.mainloop import Mainloop, Scales
from jaxq.ops.matmul.product import Product

_STRIP = 64  # Of columns, which TMA stores at once.


class Fp8BlocksMainloop(Mainloop):
    def __post_init__(self) -> None:
        super().__post_init__()
        warp, lane = split(ptx.thread_index(), ptx.WARP)
        quad, in_quad = split(lane, QUAD)
        self._top = self.warpgroup * self.tile.m_blocks * WGMMA_M
        rows = [block * WGMMA_M + half for block in range(self.tile.m_blocks) for half in (0, 8)]
        self.w_rows = [jnp.int32(0)]
        self.fragment = Fragment(self._top + 16 * warp + quad, 2 * in_quad, rows, accumulator_columns(self.tile.n))

    @property
    def gain(self) -> float:
        return 1.0

    @property
    def waits_first(self) -> bool:
        return self.tile.m > WGMMA_M

    def scale_starts(self, work: WorkTile) -> list[jax.Array]:
        """w's, and then that of each of this thread's rows of x."""
        (_, rows, blocks), top = self.product.x.block_scales.shape, work.row + self.fragment.row
        return super().scale_starts(work) + [jnp.minimum(top + row, rows - 1) * blocks for row in self.fragment.rows]

    def load_scales(self, starts: list[jax.Array], k: jax.Array) -> list[jax.Array]:
        x_gmem, count = self.product.x.block_scales, self.tile.k // K_BLOCK
        blocks = [jnp.minimum(k * count + index, x_gmem.shape[2] - 1) for index in range(count)]
        return [
            ptx.load_bits(x_gmem if index else self.w.block_scales, start + block)
            for block in blocks
            for index, start in enumerate(starts)
        ]

    def decode_scales(self, loaded: list[jax.Array]) -> Scales:
        values, count = list(map(decode.f32_scale, loaded)), 1 + len(self.fragment.rows)
        return {
            f"scale{first // count}_{row}": x * values[first]
            for first in range(0, len(values), count)
            for row, x in enumerate(values[first + 1 : first + count])
        }

    def zeros(self) -> jax.Array:
        return promotion.zeros(self.tile)

    def multiply(self, sums: jax.Array, stage: jax.Array, k: jax.Array, scales: Scales) -> jax.Array:
        start = jnp.int32(0)
        x, w = swizzled_address(self.x_smem, stage, self._top, start), swizzled_address(self.w_smem, stage, 0, start)
        elements = [each.codes_dtype for each in (self.product.x.format, self.format) if each]
        return promotion.add_stage(self.tile, elements, sums, x, w, scales)

    def finish(self, sums: jax.Array, turn: Turn, epilogue: Epilogue) -> None:
        by_row = [
            block * self.tile.n // 2 + accumulator_index(half, column)
            for block, half, column in itertools.product(range(self.tile.m_blocks), (0, 1), self.fragment.columns)
        ]
        epilogue.store(ptx.take([sums], by_row), turn.work)


class TmaFp8BlocksMainloop(Fp8BlocksMainloop):
    """For a result that needs only a cast, and leaves by TMA unless an expert's rows end inside a warpgroup's."""

    @staticmethod
    def suits(product: Product, tile: Tiling) -> bool:
        is_bare = not product.factors and not product.fusion.has_join
        return is_bare and product.batch == 1 and tile.m > WGMMA_M and product.sizes[1] % _STRIP == 0

    @classmethod
    def scratch_types(cls, scheduler: TileScheduler, product: Product, out_dtype: np.dtype) -> tuple[PyTree, ...]:
        return (TmaEpilogue.scratch(scheduler, {}, out_dtype),)

    def epilogue(self, out_gmem: Ref) -> Epilogue:
        scratch: PyTree = self.scratch[0]
        self._tma = TmaEpilogue(
            tile=self.tile, factors={}, out_gmem=out_gmem.at[:, 0], warpgroup=self.warpgroup, **scratch
        )
        return super().epilogue(out_gmem)

    def finish(self, sums: jax.Array, turn: Turn, epilogue: Epilogue) -> None:
        height = self.tile.m_blocks * WGMMA_M

        def by_tma() -> None:
            self._tma.store(ptx.as_accumulator(sums, (height, self.tile.n)), turn.work)

        if self.pipeline.scheduler.groups is None:
            return by_tma()
        from_registers = functools.partial(super().finish, sums, turn, epilogue)
        return lax.cond(turn.work.row + self._top + height <= turn.work.end, by_tma, from_registers)

    def drain(self) -> None:
        self._tma.drain()
