"""Which tiles of a product each block of a persistent kernel computes."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.gpu.mosaic.indices import split
from jaxq.gpu.mosaic.tiling import Tiling
from jaxq.runtime.groups import Groups

BLOCK_AXIS, CLUSTER_AXIS = "block", "cluster"
_BAND = 8  # Tiles are visited in bands this many high, so that those in flight share operands in the L2.


class Place(NamedTuple):
    """A tile: its product in a batch, its matrix of w, its top row, where its rows must end, and its left column."""

    member: Any
    matrix: Any
    row: Any
    end: Any
    column: Any


@dataclasses.dataclass(frozen=True)
class Schedule:
    """For a batch of [m, k] by [n, k] products. The tiles of any `groups` must fit `tile`."""

    m: int
    n: int
    k: int
    tile: Tiling
    cores: int
    batch: int = 1
    groups: Groups | None = None

    @property
    def grid(self) -> tuple[int, int]:
        down, across = self.tile.cluster
        rows = self.groups.tiles.shape[1] if self.groups else pl.cdiv(self.m, down * self.tile.m)
        return rows, pl.cdiv(self.n, across * self.tile.n)

    @property
    def clusters(self) -> int:
        return min(self.batch * math.prod(self.grid), self.cores // math.prod(self.tile.cluster))

    @property
    def steps(self) -> int:
        return pl.cdiv(self.k, self.tile.k)

    def turns(self) -> jax.Array:
        """How many tiles this block computes."""
        count = self.batch * (self.groups.count[0] if self.groups else self.grid[0]) * self.grid[1]
        return lax.div(count - lax.axis_index(BLOCK_AXIS) + self.clusters - 1, np.int32(self.clusters))

    def place(self, turn: jax.Array) -> Place:
        """Past this block's last turn, some tile that exists."""
        index = jnp.minimum(lax.axis_index(BLOCK_AXIS) + turn * self.clusters, self.batch * math.prod(self.grid) - 1)
        place = self._locate(index)
        if self.tile.shared == "w":
            return place._replace(row=place.row + lax.axis_index(CLUSTER_AXIS) * self.tile.m)
        if self.tile.shared == "x":
            return place._replace(column=place.column + lax.axis_index(CLUSTER_AXIS) * self.tile.n)
        return place

    def _locate(self, index: jax.Array) -> Place:
        down, across = self.tile.cluster
        if self.groups:  # Row by row, so that an expert's weights are still in the L2 for its next tile.
            index, j = split(index, self.grid[1])
            i, member = split(index, self.batch)
            expert, row, end = (self.groups.tiles[field, i] for field in range(3))
            return Place(member, expert * self.batch + member, row, end, j * across * self.tile.n)
        member, index = split(index, math.prod(self.grid)) if self.batch > 1 else (jnp.int32(0), index)
        i, j = plgpu.planar_snake(index, self.grid, 0, min(_BAND, self.grid[0]))
        return Place(member, member, i * down * self.tile.m, jnp.int32(self.m), j * across * self.tile.n)
