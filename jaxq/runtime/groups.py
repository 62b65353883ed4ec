"""Rows that are sorted by expert, cut into tiles that each belong to one."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.typing import Memory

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

    tiles: Memory
    count: Memory
    height: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, sizes: jax.Array, rows: int) -> Self:
        height, most = plan(rows, len(sizes))
        ends = ends_of(sizes, rows)
        experts, numbers = (jnp.arange(each, dtype=jnp.int32) for each in (len(sizes), most))
        *tiles, count = cut(jnp.diff(ends, prepend=np.int32(0)), ends, experts, numbers, height)
        return cls(jnp.stack(tiles), count[None], height)


def ends_of(sizes: jax.Array, rows: int) -> jax.Array:
    """In int32. A negative size counts as zero, and groups are cut off at `rows`."""
    sizes = sizes if sizes.dtype.itemsize >= 4 else sizes.astype(jnp.int32)
    return jnp.minimum(jnp.cumsum(jnp.clip(sizes, 0, rows), dtype=jnp.int32), rows)


def plan(rows: int, experts: int) -> tuple[int, int]:
    """A height that most groups fit if rows are routed at random, and the most tiles that there can be."""
    mean = rows / max(experts, 1)
    height = next((each for each in _HEIGHTS if each >= mean + 2 * math.sqrt(mean)), _HEIGHTS[-1])
    return height, (rows + (height - 1) * min(experts, rows)) // height


def cut(
    sizes: jax.Array, ends: jax.Array, experts: jax.Array, numbers: jax.Array, height: int
) -> tuple[jax.Array, ...]:
    """The expert, top row and end of these tiles, and the count. It has no gather, so that kernels can share it."""
    counts = (sizes + (height - 1)) >> (height.bit_length() - 1)
    within = numbers[:, None] - (jnp.cumsum(counts, dtype=jnp.int32) - counts)[None, :]
    is_own = (within >= 0) & (within < counts[None, :])
    tops = (ends - sizes)[None, :] + within * height
    columns = experts[None, :], tops, jnp.minimum(tops + height, ends[None, :])
    return *(jnp.where(is_own, each, 0).sum(1, jnp.int32) for each in columns), counts.sum(dtype=jnp.int32)
