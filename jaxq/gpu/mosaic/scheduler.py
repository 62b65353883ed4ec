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

from jaxq.formats.typing import Memory, PyTree
from jaxq.gpu.mosaic.indices import Index, divide, split
from jaxq.gpu.mosaic.tiling import Tiling
from jaxq.runtime.groups import Groups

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
    """For a batch of [m, k] by [n, k] products. The tiles of any `groups` must fit `tile`."""

    m: int
    n: int
    k: int
    tile: Tiling
    sm_count: int
    batch: int = 1
    groups: Groups | None = None

    @property
    def tables(self) -> PyTree:
        """The arrays that it reads."""
        return self.groups

    def reading(self, tables_gmem: PyTree) -> Self:
        """The same inside a kernel."""
        return dataclasses.replace(self, groups=tables_gmem)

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
        count = self.batch * (self.groups.count[0] if self.groups else self.grid[0]) * self.grid[1]
        return lax.div(count - lax.axis_index(GRID_AXIS) + self.clusters - 1, np.int32(self.clusters))

    def work(self, turn: jax.Array) -> WorkTile:
        """Past this CTA's last turn, some tile that exists."""
        index = jnp.minimum(lax.axis_index(GRID_AXIS) + turn * self.clusters, self.batch * math.prod(self.grid) - 1)
        work, (down, across) = self._locate(index), self.tile.cluster
        if down > 1:
            return work._replace(row=work.row + lax.axis_index(CLUSTER_AXIS) * self.tile.m)
        if across > 1:
            return work._replace(column=work.column + lax.axis_index(CLUSTER_AXIS) * self.tile.n)
        return work

    def with_alignment(self, work: WorkTile) -> WorkTile:
        """Tells the compiler what it forgets of a tile that a loop carries, and needs to know for tiled loads."""
        row = work.row if self.groups else pl.multiple_of(work.row, self.tile.m)
        return work._replace(row=row, column=pl.multiple_of(work.column, self.tile.n))

    def k_range(self, work: WorkTile) -> tuple[Index, Index]:
        """The start and stop of a tile's K, in stages: by default all of it. Override it to split K, or to mask it.

        A range must not be empty, and the CTAs of a cluster must have the same one.
        """
        return np.int32(0), np.int32(pl.cdiv(self.k, self.tile.k))

    def _locate(self, index: jax.Array) -> WorkTile:
        down, across = self.tile.cluster
        if self.groups:  # Row by row, so that a group's matrix is still in the L2 for its next tile.
            index, j = split(index, self.grid[1])
            i, member = split(index, self.batch)
            group, row, end = (self.groups.tiles[field, i] for field in range(3))
            return WorkTile(member, group * self.batch + member, row, end, j * across * self.tile.n)
        member, index = split(index, math.prod(self.grid)) if self.batch > 1 else (jnp.int32(0), index)
        i, j = plgpu.planar_snake(index, self.grid, 0, min(_BAND, self.grid[0]))
        return WorkTile(member, member, i * down * self.tile.m, jnp.int32(self.m), j * across * self.tile.n)


class SplitKScheduler(TileScheduler):
    """Split-K, of a single product: each member of the batch is one part of its K."""

    def k_range(self, work: WorkTile) -> tuple[Index, Index]:
        stages = pl.cdiv(self.k, self.tile.k)
        return divide(work.member * stages, self.batch), divide((work.member + 1) * stages, self.batch)

    def _locate(self, index: jax.Array) -> WorkTile:
        return super()._locate(index)._replace(matrix=jnp.int32(0))


@dataclasses.dataclass(frozen=True)
class RaggedScheduler(SplitKScheduler):
    """The parts of K start at `bounds`, int32 [batch + 1], which count stages."""

    bounds: Memory = None

    @property
    def tables(self) -> PyTree:
        return self.bounds

    def reading(self, tables_gmem: PyTree) -> Self:
        return dataclasses.replace(self, bounds=tables_gmem)

    def k_range(self, work: WorkTile) -> tuple[Index, Index]:
        return self.bounds[work.member], self.bounds[work.member + 1]


class PairScheduler(TileScheduler):
    """For a single product with two matrices. A CTA computes each of its tiles with the first, and then the second."""

    def turns(self) -> jax.Array:
        return 2 * super().turns()

    def work(self, turn: jax.Array) -> WorkTile:
        return super().work(turn >> 1)._replace(matrix=turn & 1)
