"""A persistent, warp-specialized pipeline over the tiles of a product.

One warpgroup copies operands into a ring of stages, and the others multiply them. The ring does not
drain between tiles, as `plgpu.emit_pipeline_warp_specialized`'s would, so loads overlap each epilogue.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.kernels.mosaic.tiling import CHUNK, Tiling

BLOCK_AXIS, CLUSTER_AXIS, WARPGROUP_AXIS = "block", "cluster", "warpgroup"
_BAND = 8  # Tiles are visited in bands this many high, so that those in flight share operands in the L2.


def swizzled(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Shared memory for FP8, in the layout that `wgmma` reads."""
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform((8, CHUNK)), plgpu.SwizzleTransform(CHUNK)))


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Which tiles of an [m, k] by [n, k] product each block computes."""

    m: int
    n: int
    k: int
    tile: Tiling
    cores: int

    @property
    def grid(self) -> tuple[int, int]:
        down, across = self.tile.cluster
        return pl.cdiv(self.m, down * self.tile.m), pl.cdiv(self.n, across * self.tile.n)

    @property
    def clusters(self) -> int:
        return min(math.prod(self.grid), self.cores // math.prod(self.tile.cluster))

    @property
    def steps(self) -> int:
        return pl.cdiv(self.k, self.tile.k)

    def turns(self) -> jax.Array:
        """How many tiles this block computes."""
        remaining = math.prod(self.grid) - lax.axis_index(BLOCK_AXIS)
        return lax.div(remaining + self.clusters - 1, np.int32(self.clusters))

    def for_each_tile(self, body: Callable[[jax.Array, jax.Array, jax.Array], None]) -> None:
        """Calls `body(first step, top row, left column)`. Steps are numbered on from tile to tile."""

        @pl.loop(np.int32(0), self.turns())
        def _(turn: jax.Array) -> None:
            index = lax.axis_index(BLOCK_AXIS) + turn * self.clusters
            i, j = plgpu.planar_snake(index, self.grid, 0, min(_BAND, self.grid[0]))
            if self.tile.shared == "w":
                i = 2 * i + lax.axis_index(CLUSTER_AXIS)
            if self.tile.shared == "x":
                j = 2 * j + lax.axis_index(CLUSTER_AXIS)
            body(turn * self.steps, i * self.tile.m, j * self.tile.n)


@dataclasses.dataclass(frozen=True)
class Ring:
    """Stages of x and w in shared memory, each with a barrier for "filled" and one for "drained"."""

    x: Any
    w: Any
    filled: Any
    drained: Any

    @staticmethod
    def barriers(tile: Tiling, stages: int) -> tuple[Any, Any]:
        filled = plgpu.Barrier(num_arrivals=2, num_barriers=stages)
        if tile.shared is None:
            return filled, plgpu.Barrier(num_arrivals=tile.warpgroups, num_barriers=stages)
        return filled, plgpu.ClusterBarrier(
            collective_axes=(CLUSTER_AXIS,), num_arrivals=tile.warpgroups, num_barriers=stages
        )

    def acquire(self, step: jax.Array) -> tuple[Any, Any]:
        """Waits for a step's x and w."""
        slot = self._slot(step)
        plgpu.barrier_wait(self.filled.at[slot])
        return self.x.at[slot], self.w.at[slot]

    def release(self, step: jax.Array) -> None:
        plgpu.barrier_arrive(self.drained.at[self._slot(step)])

    def fill(self, schedule: Schedule, x_source: Callable[..., Any], w_source: Callable[..., Any]) -> None:
        """The loading warpgroup's whole job. A source gives global memory for (first row, slice of K)."""
        tile, stages = schedule.tile, self.x.shape[0]

        @schedule.for_each_tile
        def _(first: jax.Array, row: jax.Array, column: jax.Array) -> None:
            @pl.loop(np.int32(0), np.int32(schedule.steps))
            def _(step: jax.Array) -> None:
                slot, depth = self._slot(first + step), pl.ds(step * tile.k, tile.k)
                pl.when(first + step >= stages)(lambda: plgpu.barrier_wait(self.drained.at[slot]))
                for name, source, stage in (
                    ("w", w_source(column, depth), self.w),
                    ("x", x_source(row, depth), self.x),
                ):
                    axes = CLUSTER_AXIS if tile.shared == name else None
                    plgpu.copy_gmem_to_smem(
                        source, stage.at[slot, : source.shape[0]], self.filled.at[slot], collective_axes=axes
                    )

        # A block must outlive its neighbour's last arrivals on its barriers.
        @pl.loop(np.int32(0), jnp.minimum(schedule.turns() * schedule.steps, stages))
        def _(slot: jax.Array) -> None:
            plgpu.barrier_wait(self.drained.at[slot])

    def _slot(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, np.int32(self.x.shape[0]))
