"""The Hopper matmul's epilogue: scales a warpgroup's sums, adds the bias, and stores them through shared memory."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.dtypes import F32
from jaxq.formats.epilogue import epilogue
from jaxq.gpu.mosaic.scheduler import Schedule
from jaxq.gpu.mosaic.tiling import SLAB, Tiling
from jaxq.runtime.shapes import pad_to, round_up

# The output's M must be a multiple of this. Before 0.11, jax swizzles only memory that is tiled.
ROW_MULTIPLE = 1 if jax.__version_info__ >= (0, 11) else 8
_AXES = (0, 1, 1)  # The output axis along which each factor varies: x's scale, w's scale and the bias.
_BUFFERS = 2  # One fills while the other is copied out.
_TMA_ALIGNMENT = 128
_ALLOCATION_ALIGNMENT = 1024


class Writer:
    """One warpgroup's. A factor of one value is read once; a longer one is copied in while its tile is summed."""

    def __init__(
        self,
        tile: Tiling,
        group: jax.Array,
        factors: Sequence[Any],
        out: Any,
        buffers: Any,
        vectors: dict[int, Any],
        arrived: Any,
    ) -> None:
        self._tile, self._factors, self._out = tile, factors, out
        self._top = group * tile.slabs * SLAB
        self._buffers = buffers.at[group]
        self._scalars = {index: factor[0].astype(F32) for index, factor in enumerate(factors) if index not in vectors}
        self._vectors = {index: vector.at[group] for index, vector in vectors.items()}
        self._arrived = arrived.at[group]

    @staticmethod
    def prepare(schedule: Schedule, *factors: jax.Array | None) -> list[jax.Array]:
        """x's scale, w's scale and the bias if there is one, padded so that no tile reads past them."""
        tile = schedule.tile
        lengths = np.multiply(schedule.grid, tile.cluster) * (tile.m, tile.n)
        return [
            factor if factor.size == 1 else pad_to(factor, (int(lengths[axis]),))
            for factor, axis in zip(factors, _AXES, strict=True)
            if factor is not None
        ]

    @staticmethod
    def scratch(schedule: Schedule, factors: Sequence[jax.Array], dtype: np.dtype[Any]) -> tuple[tuple[Any, ...], int]:
        """The constructor's last three arguments, and their bytes of shared memory."""
        tile = schedule.tile
        vectors = {
            index: plgpu.SMEM(
                (tile.warpgroups, round_up(_length(tile, index), _TMA_ALIGNMENT // factor.dtype.itemsize)), factor.dtype
            )
            for index, factor in enumerate(factors)
            if factor.size > 1
        }
        # Beside several vectors, wider buffers would cost the largest tiles a pipeline stage.
        width = math.gcd(schedule.n, tile.n, (128 if len(vectors) < 2 else 64) // dtype.itemsize)
        tiling = [plgpu.TilingTransform((ROW_MULTIPLE, width))] if ROW_MULTIPLE > 1 else []
        swizzle = (*tiling, plgpu.SwizzleTransform(width * dtype.itemsize)) if width * dtype.itemsize >= 32 else ()
        buffers = plgpu.SMEM((tile.warpgroups, _BUFFERS, SLAB, width), dtype, transforms=swizzle)
        arrived = plgpu.Barrier(num_arrivals=max(1, len(vectors)), num_barriers=tile.warpgroups)
        size = sum(
            round_up(math.prod(memory.shape) * memory.dtype.itemsize, _ALLOCATION_ALIGNMENT)
            for memory in (buffers, *vectors.values())
        )
        return (buffers, vectors, arrived), size

    def prefetch(self, row: jax.Array, column: jax.Array) -> None:
        for index, vector in self._vectors.items():
            start, length = (row + self._top, column)[_AXES[index]], _length(self._tile, index)
            plgpu.copy_gmem_to_smem(self._factors[index].at[pl.ds(start, length)], vector.at[:length], self._arrived)

    def write(self, sums: Sequence[jax.Array], row: jax.Array, column: jax.Array) -> None:
        if self._vectors:
            plgpu.barrier_wait(self._arrived)
        width = self._buffers.shape[-1]
        strips = [(slab, left) for slab in range(len(sums)) for left in range(0, self._tile.n, width)]
        for number, (slab, left) in enumerate(strips):
            x_scale, w_scale, *bias = (
                self._factor(index, (slab * SLAB, left), (SLAB, width)) for index in range(len(self._factors))
            )
            values = epilogue(
                sums[slab][:, left : left + width], x_scale * w_scale, bias[0] if bias else None, self._out.dtype
            )
            if number == 0 or number >= _BUFFERS:
                plgpu.wait_smem_to_gmem(_BUFFERS - 1 if number else 0, wait_read_only=True)
            buffer = self._buffers.at[number % _BUFFERS]
            buffer[...] = values
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(
                buffer, self._out.at[pl.ds(row + self._top + slab * SLAB, SLAB), pl.ds(column + left, width)]
            )

    def finish(self) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _factor(self, index: int, corner: tuple[int, int], shape: tuple[int, int]) -> jax.Array:
        if index in self._scalars:
            return self._scalars[index]
        axis = _AXES[index]
        values = self._vectors[index][pl.ds(corner[axis], shape[axis])]
        return lax.broadcast_in_dim(values.astype(F32), shape, (axis,))


def _length(tile: Tiling, index: int) -> int:
    """How much of a factor one warpgroup needs for one tile."""
    return (tile.slabs * SLAB, tile.n)[_AXES[index]]
