"""The tiles of experts' products."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from jaxq.formats.typing import Memory, PyTree
from jaxq.gpu.mosaic.indices import Index, divide
from jaxq.gpu.mosaic.scheduler import TileScheduler, WorkTile, in_bands
from jaxq.ops.matmul.ragged.rows import BLOCK


@dataclasses.dataclass(frozen=True)
class BlockScheduler(TileScheduler):
    """A tile is one block high, and takes the matrix of that block's owner. Only the first `used[0]` are computed."""

    owners: Memory = None
    used: Memory = None

    @property
    def tables(self) -> PyTree:
        return self.owners, self.used

    def reading(self, tables_gmem: PyTree) -> Self:
        return dataclasses.replace(self, owners=tables_gmem[0], used=tables_gmem[1])

    def work(self, turn: jax.Array) -> WorkTile:
        work = super().work(turn)
        return work._replace(matrix=self._owner(divide(work.row, BLOCK)))

    def shares_matrix(self, work: WorkTile) -> jax.Array:
        """With the other CTA of a cluster that is two blocks high."""
        return self._owner(divide(work.row, BLOCK) ^ 1) == work.matrix

    def _owner(self, block: jax.Array) -> jax.Array:
        return self.owners[jnp.minimum(block, self.owners.shape[0] - 1)]

    def _tiles_down(self) -> jax.Array:
        return divide(self.used[0] + self.tile.cluster[0] - 1, self.tile.cluster[0])

    def _locate(self, index: jax.Array) -> WorkTile:
        down, height, zero = self.tile.cluster[0], self._tiles_down(), jnp.int32(0)
        i, j = in_bands(jnp.minimum(index, height * self.grid[1] - 1), height, self.grid[1])
        return WorkTile(zero, zero, i * down * BLOCK, jnp.int32(self.m), j * self.tile.n)


@dataclasses.dataclass(frozen=True)
class RaggedScheduler(TileScheduler):
    """Each member of the batch sums over its own part of K. They start at `bounds`, which count stages."""

    bounds: Memory = None

    @property
    def tables(self) -> PyTree:
        return self.bounds

    def reading(self, tables_gmem: PyTree) -> Self:
        return dataclasses.replace(self, bounds=tables_gmem)

    def k_range(self, work: WorkTile) -> tuple[Index, Index]:
        return self.bounds[work.member], self.bounds[work.member + 1]
