"""The rows of an expert layer in training. Each expert has whole blocks, so no scale along the tokens spans two."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.bits import from_bits, to_bits
from jaxq.runtime.groups import Groups

BLOCK = 128


class Rows(NamedTuple):
    """A slot is one of a token's k choices. Even an expert with none has a block, which is all padding.

    The blocks after the last expert's are spare. Kernels neither read nor write them.

    Attributes:
        positions: int32 [T, k]: each slot's row, or -1 if it has no expert.
        slots: int32 [rows]: each row's slot, or -1 if it is padding.
        bounds: int32 [E + 1]: where each expert's rows start, in blocks.
    """

    positions: jax.Array
    slots: jax.Array
    bounds: jax.Array

    @classmethod
    def of_keys(cls, keys: jax.Array, experts: int) -> Self:
        """Of int32 [T, k]: each slot's expert, or `experts` for none."""
        narrow = keys.ravel().astype(np.min_scalar_type(experts))  # A radix sort takes a pass for each byte.
        _, order = lax.sort_key_val(narrow, _count_to(keys.size))
        ends = (keys.reshape(1, -1) <= _count_to(experts)[:, None]).sum(1, jnp.int32)
        ranks, bounds = _spread(ends, keys.size)
        return cls._of_slots(take(order, ranks, -1), bounds, keys.shape)

    @classmethod
    def of_ends(cls, ends: jax.Array, tokens: int) -> Self:
        """For tokens that are sorted by expert already, and have one each."""
        return cls._of_slots(*_spread(ends, tokens), (tokens, 1))

    @classmethod
    def _of_slots(cls, slots: jax.Array, bounds: jax.Array, shape: tuple[int, ...]) -> Self:
        nowhere = jnp.full_like(slots, -1, shape=shape).ravel()
        positions = nowhere.at[slots].set(_count_to(len(slots)), mode="drop", wrap_negative_indices=False)
        return cls(positions.reshape(shape), slots, bounds)

    @property
    def tokens(self) -> jax.Array:
        """Each row's, or -1."""
        return self.slots // max(self.positions.shape[1], 1)

    @property
    def groups(self) -> Groups:
        return Groups.of(jnp.diff(self.bounds) * BLOCK, len(self.slots))

    @property
    def owners(self) -> jax.Array:
        return owners_of(self.bounds, len(self.slots) // BLOCK)

    def without_padding(self, y: jax.Array) -> jax.Array:
        """With zeros there, and in spare blocks."""
        return jnp.where(self.slots[:, None] >= 0, y, jnp.zeros_like(y))

    def sum_by_expert(self, of_blocks: jax.Array) -> jax.Array:
        """A scatter would add in no fixed order, and a product with zeros and ones would spread one expert's NaN."""
        blocks = _count_to(len(of_blocks))[None]
        is_own = (self.bounds[:-1, None] <= blocks) & (blocks < self.bounds[1:, None])
        return jnp.where(is_own[..., None], of_blocks[None], 0).sum(1)

    def amax_by_expert(self, of_blocks: jax.Array) -> jax.Array:
        """Each block gets its expert's. On the bits, a maximum keeps NaN."""
        owners, bits = owners_to_scatter(self.bounds, len(of_blocks)), to_bits(of_blocks)
        most = jnp.zeros_like(bits, shape=(len(self.bounds) - 1, *bits.shape[1:])).at[owners].max(bits, mode="drop")
        return from_bits(most[self.owners])


def owners_of(bounds: jax.Array, blocks: int) -> jax.Array:
    """Each block's expert. Spare ones count as the last expert's."""
    return (bounds[None, 1:-1] <= _count_to(blocks)[:, None]).sum(1, jnp.int32)


def owners_to_scatter(bounds: jax.Array, blocks: int) -> jax.Array:
    """The same, but out of range for spare blocks, so that a scatter drops them."""
    return jnp.where(_count_to(blocks) < bounds[-1], owners_of(bounds, blocks), len(bounds) - 1)


def take(x: jax.Array, index: jax.Array, fill: int = 0) -> jax.Array:
    """`x[index]`, with `fill` where that is -1."""
    if not len(x):
        return jnp.full_like(index, fill, x.dtype, (*index.shape, *x.shape[1:]))
    return x.at[index].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def _spread(ends: jax.Array, slots: int) -> tuple[jax.Array, jax.Array]:
    """Given where each expert's slots end once all are sorted: each row's rank among those, or -1; and the bounds."""
    sizes, blocks = jnp.diff(ends, prepend=jnp.int32(0)), slots // BLOCK + len(ends)
    bounds = jnp.cumulative_sum(jnp.maximum(-(-sizes // BLOCK), 1), dtype=jnp.int32, include_initial=True)
    owners = owners_of(bounds, blocks)
    ranks = ((ends - sizes)[owners] + (_count_to(blocks) - bounds[owners]) * BLOCK)[:, None] + _count_to(BLOCK)[None]
    return jnp.where(ranks < ends[owners][:, None], ranks, -1).ravel(), bounds


def _count_to(length: int) -> jax.Array:
    return jnp.arange(length, dtype=jnp.int32)
