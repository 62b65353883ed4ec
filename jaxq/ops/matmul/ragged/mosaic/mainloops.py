"""How the consumers sum a tile of an expert's product. A stage holds the left operand, the right, and any scales."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.dtypes import F32
from jaxq.formats.typing import Memory
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.fragments import QUAD, swizzle
from jaxq.gpu.mosaic.indices import divide, split
from jaxq.gpu.mosaic.pipeline import Pipeline, Turn
from jaxq.gpu.mosaic.scheduler import WorkTile
from jaxq.gpu.mosaic.tiling import K_BLOCK, WGMMA_M, Tiling
from jaxq.ops.matmul.mosaic import promotion
from jaxq.ops.matmul.mosaic.fp8 import accumulate

_SHARE = Tiling(K_BLOCK, K_BLOCK, 1)  # A warpgroup's, in FP8.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mainloop:
    """In bf16, where warpgroups share out the rows.

    Attributes:
        pipeline: The ring.
        warpgroup: This consumer's number.
        is_transposed: For each operand, whether a stage of it is [K, rows].
        scales_gmem: The right operand's: [matrices, blocks of its rows, blocks of K].
    """

    pipeline: Pipeline
    warpgroup: jax.Array
    is_transposed: tuple[bool, bool]
    scales_gmem: Memory

    @staticmethod
    def stored_tile(tile: Tiling) -> Tiling:
        """As the epilogue sees it, for which warpgroups lie one below another."""
        return tile

    def stored_work(self, work: WorkTile) -> WorkTile:
        return work

    def first_scale(self, work: WorkTile) -> jax.Array | None:
        return None

    def sum(self, turn: Turn, scale: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        """Takes this tile's `first_scale`, and gives the next one's too."""

        def multiply(accumulator: Memory, stage: list[Memory], _depth: slice) -> None:
            (left, right), own = stage, pl.ds(self.warpgroup * WGMMA_M, WGMMA_M)
            left = left.at[:, own].transpose((1, 0)) if self.is_transposed[0] else left.at[own]
            plgpu.wgmma(accumulator, left, right if self.is_transposed[1] else right.transpose((1, 0)))

        return accumulate(self.pipeline, turn, multiply), None


class Fp8Mainloop(Mainloop):
    """Each warpgroup has one block of the right operand's rows, so that a tile is only as high as a block of rows."""

    @staticmethod
    def stored_tile(tile: Tiling) -> Tiling:
        return Tiling(tile.warpgroups * tile.m, K_BLOCK, tile.warpgroups)

    def stored_work(self, work: WorkTile) -> WorkTile:
        offset = self.warpgroup * K_BLOCK
        return work._replace(row=work.row - offset, column=work.column + offset)

    def first_scale(self, work: WorkTile) -> jax.Array:
        return ptx.load_bits(self.scales_gmem, self._start(work) + self.pipeline.scheduler.k_range(work)[0])

    def sum(self, turn: Turn, scale: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        pipeline, (*codes, scales_smem) = self.pipeline, self.pipeline.smem
        left, right = (ptx.shared_address(each, swizzle(each.shape, each.dtype)) for each in codes)
        right += self.warpgroup * K_BLOCK * K_BLOCK
        warp, lane = split(ptx.thread_index(), ptx.WARP)
        own_scales = ptx.shared_address(scales_smem) + F32.itemsize * (16 * warp + divide(lane, QUAD))
        start, following = self._start(turn.work), turn.next_work
        next_start = self._start(following) + pipeline.scheduler.k_range(following)[0]

        def add_step(k: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            step, (sums, bits) = turn.step(k), carry
            stage, tile = pipeline.stage(step), pipeline.scheduler.tile
            pipeline.wait(step)
            of_right, at = ptx.as_f32(bits, F32), own_scales + stage * (tile.m * F32.itemsize)
            scales = {
                f"scale0_{number}": of_right * ptx.scalar(f"ld.shared.f32 $result, [$at + {4 * row}];", F32, at=at)
                for number, row in enumerate((0, 8, WGMMA_M, WGMMA_M + 8))
            }
            # A step ahead, which hides its latency.
            bits = ptx.load_bits(self.scales_gmem, jnp.where(k == turn.k_range[1] - 1, next_start, start + k + 1))
            addresses = left + stage * (tile.m * K_BLOCK), right + stage * (tile.n * K_BLOCK)
            sums = promotion.add_stage(_SHARE, [each.dtype for each in codes], sums, *addresses, scales)
            pipeline.release(step)
            return sums, bits

        sums, scale = lax.fori_loop(*turn.k_range, add_step, (promotion.zeros(_SHARE), scale))
        return ptx.as_accumulator(sums, (K_BLOCK, K_BLOCK)), scale

    def _start(self, work: WorkTile) -> jax.Array:
        matrices, height, length = self.scales_gmem.shape
        block = jnp.minimum(divide(work.column, K_BLOCK) + self.warpgroup, height - 1)
        return ((work.matrix * height if matrices > 1 else 0) + block) * length


class InterpretedMainloop(Mainloop):
    """Either of them in jax.numpy, for one warpgroup and a tile that is one block wide."""

    def sum(self, turn: Turn, scale: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        work, tile = turn.work, self.pipeline.scheduler.tile

        def add_step(k: jax.Array, sums: jax.Array) -> jax.Array:
            left, right, *scales = (each[...].astype(F32) for each in self.pipeline.wait(turn.step(k)))
            left, right = left.T if self.is_transposed[0] else left, right if self.is_transposed[1] else right.T
            part = jnp.matmul(left, right, precision=lax.Precision.HIGHEST)
            if self.scales_gmem is not None:
                matrix = work.matrix if self.scales_gmem.shape[0] > 1 else 0
                part *= scales[0][:, None] * self.scales_gmem[matrix, divide(work.column, K_BLOCK), k]
            self.pipeline.release(turn.step(k))
            return sums + part

        return lax.fori_loop(*turn.k_range, add_step, jnp.zeros((tile.m, tile.n), F32)), None
