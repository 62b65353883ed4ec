"""The tile scheduler: which tiles each CTA of a persistent kernel computes, and over which range of K."""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic.indices import Index, divide, split
from jaxq.gpu.mosaic.tiling import Tiling
from jaxq.runtime.groups import Groups
from jaxq.runtime.padding import Extent

GRID_AXIS, CLUSTER_AXIS = "grid", "cluster"
_BAND = 8  # Tiles are visited in bands this many high, so that those in flight share operands in the L2.


class WorkTile(NamedTuple):
    """A tile of the result.

    Attributes:
        member: Its product, in a batch.
        matrix: Its matrix of the second operand, counted over groups and members.
        row: Its top row.
        end: Where its rows must end: with groups, that may be inside the tile.
        column: Its left column.
    """

    member: jax.Array
    matrix: jax.Array
    row: jax.Array
    end: jax.Array
    column: jax.Array


@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """For a batch of [m, k] by [n, k] products. The tiles of any `groups` must fit `tile`.

    Attributes:
        extent: Of a single product's M or K. What lies beyond it is skipped.
        overlaps: Whether the last tiles down are moved up to end with the extent, so that nothing is read beyond it.
    """

    m: int
    n: int
    k: int
    tile: Tiling
    sm_count: int
    batch: int = 1
    groups: Groups | None = None
    extent: Extent | None = None
    overlaps: bool = False

    @property
    def tables(self) -> PyTree:
        """The arrays that it reads."""
        return self.groups, self.extent

    def reading(self, tables_gmem: PyTree) -> Self:
        """The same inside a kernel."""
        groups, extent = tables_gmem
        return dataclasses.replace(self, groups=groups, extent=extent and Extent(extent.length[0], extent.is_summed))

    @property
    def skips_rows(self) -> bool:
        return self.extent is not None and not self.extent.is_summed

    @property
    def rows(self) -> jax.Array:
        """Those that are real, inside a kernel."""
        return self.extent.length if self.extent and self.skips_rows else jnp.int32(self.m)

    def can_overlap(self, loaded_rows: int) -> bool:
        """If so many are loaded for a tile. Where two tiles overlap, both store the same bits."""
        return self.skips_rows and loaded_rows == self.tile.m <= self.m // 2

    @property
    def grid(self) -> tuple[int, int]:
        down, across = self.tile.cluster
        rows = self.groups.tiles.shape[1] if self.groups else pl.cdiv(self.m, down * self.tile.m)
        return rows, pl.cdiv(self.n, across * self.tile.n)

    @property
    def clusters(self) -> int:
        return min(self.batch * math.prod(self.grid), self.sm_count // self.tile.cluster_size)

    def turns(self) -> jax.Array:
        """How many tiles this CTA computes."""
        count = self.batch * self._tiles_down() * self.grid[1]
        return lax.div(count - lax.axis_index(GRID_AXIS) + self.clusters - 1, np.int32(self.clusters))

    def work(self, turn: jax.Array) -> WorkTile:
        """Past this CTA's last turn, some tile that exists."""
        down = self._tiles_down() if self.skips_rows else self.grid[0]
        index = jnp.minimum(lax.axis_index(GRID_AXIS) + turn * self.clusters, self.batch * down * self.grid[1] - 1)
        work, (down, across) = self._locate(index), self.tile.cluster
        if down > 1:
            work = work._replace(row=work.row + lax.axis_index(CLUSTER_AXIS) * self.tile.m)
        if across > 1:
            work = work._replace(column=work.column + lax.axis_index(CLUSTER_AXIS) * self.tile.n)
        return work._replace(row=jnp.minimum(work.row, self.rows - self.tile.m)) if self.overlaps else work

    def with_alignment(self, work: WorkTile) -> WorkTile:
        """Tells the compiler what it forgets of a tile that a loop carries, and needs to know for tiled loads."""
        row = work.row if self.groups or self.overlaps else pl.multiple_of(work.row, self.tile.m)
        return work._replace(row=row, column=pl.multiple_of(work.column, self.tile.n))

    def k_range(self, work: WorkTile) -> tuple[Index, Index]:
        """The start and stop of a tile's K, in stages: by default all of it. Override it to split K, or to mask it.

        The CTAs of a cluster must have the same range. The products' mainloops also need it not to be empty.
        """
        if self.extent and self.extent.is_summed:
            return np.int32(0), divide(self.extent.length + (self.tile.k - 1), self.tile.k)
        return np.int32(0), np.int32(pl.cdiv(self.k, self.tile.k))

    def _tiles_down(self) -> jax.Array | int:
        """Those that have rows. A cluster's count as one."""
        if self.groups:
            return self.groups.count[0]
        height = self.tile.cluster[0] * self.tile.m
        return divide(self.rows + (height - 1), height) if self.skips_rows else self.grid[0]

    def _locate(self, index: jax.Array) -> WorkTile:
        down, across = self.tile.cluster
        if self.groups:  # Row by row, so that a group's matrix is still in the L2 for its next tile.
            index, j = split(index, self.grid[1])
            i, member = split(index, self.batch)
            group, row, end = (self.groups.tiles[field, i] for field in range(3))
            return WorkTile(member, group * self.batch + member, row, end, j * across * self.tile.n)
        if self.skips_rows:
            index, member = split(index, self.batch)
            i, j = in_bands(index, self._tiles_down(), self.grid[1])
        else:
            member, index = split(index, math.prod(self.grid)) if self.batch > 1 else (jnp.int32(0), index)
            i, j = plgpu.planar_snake(index, self.grid, 0, min(_BAND, self.grid[0]))
        return WorkTile(member, member, i * down * self.tile.m, self.rows, j * across * self.tile.n)


def in_bands(index: jax.Array, down: jax.Array | int, across: int) -> tuple[jax.Array, jax.Array]:
    """`planar_snake`, for a grid whose height is known only at run time."""
    band, index = split(index, _BAND * across)
    height = jnp.minimum(down - band * _BAND, _BAND)
    j = lax.div(index, height)
    return band * _BAND + index - j * height, jnp.where(band & 1 == 0, j, across - 1 - j)


class SplitKScheduler(TileScheduler):
    """Split-K, of a single product: each member of the batch is one part of its K."""

    def k_range(self, work: WorkTile) -> tuple[Index, Index]:
        stages = pl.cdiv(self.k, self.tile.k)
        return divide(work.member * stages, self.batch), divide((work.member + 1) * stages, self.batch)

    def _locate(self, index: jax.Array) -> WorkTile:
        return super()._locate(index)._replace(matrix=jnp.int32(0))


class PairScheduler(TileScheduler):
    """For a single product with two matrices. A CTA computes each of its tiles with the first, and then the second."""

    def can_overlap(self, loaded_rows: int) -> bool:
        return False  # One CTA's gate would overwrite the other's result.

    def turns(self) -> jax.Array:
        return 2 * super().turns()

    def work(self, turn: jax.Array) -> WorkTile:
        return super().work(turn >> 1)._replace(matrix=turn & 1)
