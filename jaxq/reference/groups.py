"""Rows that are sorted by expert, cut into tiles that each belong to one."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_HEIGHTS = (8, 16, 32, 64, 128, 256)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """The tiles of a grouped product.

    Attributes:
        tiles: int32 [3, tiles]: each one's expert, top row and end. Spare ones have no rows, but a valid expert.
        count: int32 [1]: how many are not spare. They come first.
        height: The most rows in a tile.
    """

    tiles: Any
    count: Any
    height: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, sizes: jax.Array, rows: int) -> Self:
        """A negative size counts as zero, and groups are cut off at `rows`."""
        height, most = plan(rows, len(sizes))
        sizes = sizes if sizes.dtype.itemsize >= 4 else sizes.astype(jnp.int32)
        ends = jnp.minimum(jnp.cumsum(jnp.clip(sizes, 0, rows), dtype=jnp.int32), rows)
        *tiles, count = cut(jnp.diff(ends, prepend=np.int32(0)), ends, jnp.arange(most, dtype=jnp.int32), height)
        return cls(jnp.stack(tiles), count[None], height)


def plan(rows: int, experts: int) -> tuple[int, int]:
    """A height that most groups fit if rows are routed at random, and the most tiles that there can be."""
    mean = rows / max(experts, 1)
    height = next((each for each in _HEIGHTS if each >= mean + 2 * math.sqrt(mean)), _HEIGHTS[-1])
    return height, (rows + (height - 1) * min(experts, rows)) // height


def cut(sizes: jax.Array, ends: jax.Array, numbers: jax.Array, height: int) -> tuple[jax.Array, ...]:
    """The expert, top row and end of these tiles, and the count. It has no gather, so that kernels can share it."""
    counts = (sizes + (height - 1)) >> (height.bit_length() - 1)
    within = numbers[:, None] - (jnp.cumsum(counts, dtype=jnp.int32) - counts)[None, :]
    is_own = (within >= 0) & (within < counts[None, :])
    tops = (ends - sizes)[None, :] + within * height
    columns = lax.broadcasted_iota(jnp.int32, within.shape, 1), tops, jnp.minimum(tops + height, ends[None, :])
    return *(jnp.where(is_own, each, 0).sum(1, jnp.int32) for each in columns), counts.sum(dtype=jnp.int32)


def by_tile(product: Callable[..., jax.Array], x: Any, stacked: Any, groups: Groups) -> jax.Array:
    """`product(a tile's rows of x, *its expert's members of stacked)` for each tile; zeros for rows in none.

    Only one expert is ever decoded, in the backward pass too. Spare tiles are computed and dropped, since a branch on
    data could not be captured in a CUDA graph.
    """
    rows = x.shape[0]

    def take(tree: Any, length: int, index: jax.Array) -> Any:
        def leaf(each: jax.Array) -> jax.Array:
            if each.ndim and len(each) == length:
                return each.at[index].get(mode="fill", fill_value=0)
            return each[0] if each.ndim > index.ndim == 0 else each  # A scale that all share.

        return jax.tree.map(leaf, tree)

    @jax.checkpoint
    def tile_values(expert: jax.Array, index: jax.Array) -> jax.Array:
        return product(take(x, rows, index), *take(stacked, stacked[0].shape[0], expert))

    if not rows:
        return product(x, *take(stacked, stacked[0].shape[0], jnp.int32(0)))
    experts, tops, ends = groups.tiles
    index = tops[:, None] + jnp.arange(groups.height, dtype=jnp.int32)[None, :]
    index = jnp.where(index < ends[:, None], index, rows)
    values = lax.map(lambda tile: tile_values(*tile), (experts, index))
    return jnp.zeros((rows, *values.shape[2:]), values.dtype).at[index].set(values, mode="drop")
