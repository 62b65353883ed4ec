"""Stores `wgmma` accumulators with TMA, through shared memory, and so without holding up the next tile."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping

import jax
import numpy as np
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.dtypes import F32
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic.epilogue.base import AXES, Epilogue
from jaxq.gpu.mosaic.scheduler import TileScheduler, WorkTile
from jaxq.gpu.mosaic.tiling import WGMMA_M, Tiling
from jaxq.runtime.shapes import pad_to, round_up

# The result's M must be a multiple of this. Before 0.11, jax swizzles only memory that is tiled.
ROW_MULTIPLE = 1 if jax.__version_info__ >= (0, 11) else 8
_BUFFERS = 2  # One fills while TMA reads the other.
_TMA_ALIGNMENT = 128


@dataclasses.dataclass(kw_only=True)
class TmaEpilogue(Epilogue):
    """Into [rows, columns]. A factor is one value, which is read once, or a vector from `padded`.

    Attributes:
        warpgroup: This consumer's number. Consumers share out the tile's rows.
        out_smem: Each one's buffers.
        factors_smem: Each one's part of each vector.
        arrived: Each one's barrier for those.
    """

    warpgroup: jax.Array
    out_smem: Ref
    factors_smem: Mapping[str, Ref]
    arrived: Ref

    def __post_init__(self) -> None:
        self._top = self.warpgroup * self.tile.m_blocks * WGMMA_M
        self._scalars = {
            name: ref[0].astype(F32) for name, ref in self.factors.items() if name not in self.factors_smem
        }

    @staticmethod
    def padded(scheduler: TileScheduler, factors: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """So that no tile reads past them."""
        tile = scheduler.tile
        lengths = np.multiply(scheduler.grid, tile.cluster) * (tile.m, tile.n)
        return {
            name: factor if factor.size == 1 else pad_to(factor, (int(lengths[AXES[name]]),))
            for name, factor in factors.items()
        }

    @staticmethod
    def scratch(scheduler: TileScheduler, factors: Mapping[str, jax.Array], dtype: np.dtype) -> dict[str, PyTree]:
        """The memory of the last three attributes."""
        tile = scheduler.tile
        vectors = {
            name: plgpu.SMEM(
                (tile.warpgroups, round_up(_length(tile, name), _TMA_ALIGNMENT // factor.dtype.itemsize)), factor.dtype
            )
            for name, factor in factors.items()
            if factor.size > 1
        }
        # Beside several vectors, wider buffers would cost the largest tiles a pipeline stage.
        width = math.gcd(scheduler.n, tile.n, (128 if len(vectors) < 2 else 64) // dtype.itemsize)
        tiling = [plgpu.TilingTransform((ROW_MULTIPLE, width))] if ROW_MULTIPLE > 1 else []
        swizzle = (*tiling, plgpu.SwizzleTransform(width * dtype.itemsize)) if width * dtype.itemsize >= 32 else ()
        return {
            "out_smem": plgpu.SMEM((tile.warpgroups, _BUFFERS, WGMMA_M, width), dtype, transforms=swizzle),
            "factors_smem": vectors,
            "arrived": plgpu.Barrier(num_arrivals=max(1, len(vectors)), num_barriers=tile.warpgroups),
        }

    def prefetch(self, work: WorkTile) -> None:
        for name, smem in self.factors_smem.items():
            start, length = (work.row + self._top, work.column)[AXES[name]], _length(self.tile, name)
            source, target = self.factors[name].at[pl.ds(start, length)], smem.at[self.warpgroup].at[:length]
            plgpu.copy_gmem_to_smem(source, target, self.arrived.at[self.warpgroup])

    def store(self, sums: jax.Array, work: WorkTile) -> None:
        """`sums` are this consumer's rows of the tile. They leave in strips as wide as a buffer."""
        if self.factors_smem:
            plgpu.barrier_wait(self.arrived.at[self.warpgroup])
        width = self.out_smem.shape[-1]
        corners = itertools.product(range(0, len(sums), WGMMA_M), range(0, self.tile.n, width))
        for number, (top, left) in enumerate(corners):
            spread = functools.partial(self._spread, corner=(top, left), shape=(WGMMA_M, width))
            results = self._results(sums[top : top + WGMMA_M, left : left + width], spread)
            if number == 0 or number >= _BUFFERS:
                plgpu.wait_smem_to_gmem(_BUFFERS - 1 if number else 0, wait_read_only=True)
            buffer = self.out_smem.at[self.warpgroup].at[number % _BUFFERS]
            buffer[...] = results
            plgpu.commit_smem()
            rows, columns = pl.ds(work.row + self._top + top, WGMMA_M), pl.ds(work.column + left, width)
            plgpu.copy_smem_to_gmem(buffer, self.out_gmem.at[rows, columns])

    def drain(self) -> None:
        """After the last tile. Shared memory must outlive TMA's reads of it."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _spread(self, name: str, *, corner: tuple[int, int], shape: tuple[int, int]) -> jax.Array:
        if name in self._scalars:
            return self._scalars[name]
        axis = AXES[name]
        values = self.factors_smem[name].at[self.warpgroup][pl.ds(corner[axis], shape[axis])]
        return lax.broadcast_in_dim(values.astype(F32), shape, (axis,))


def _length(tile: Tiling, name: str) -> int:
    """How much of a factor one consumer needs for one tile."""
    return (tile.m_blocks * WGMMA_M, tile.n)[AXES[name]]
