"""The rows of an expert layer in training. Each expert has whole blocks, so no scale along the tokens spans two."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.dtypes import F32
from jaxq.ops.experts.reference import order_slots
from jaxq.ops.matmul.reference import RAGGED_BLOCK
from jaxq.runtime.groups import Groups


class Rows(NamedTuple):
    """A slot is one of a token's k choices. Even an expert with none has a block, which is all padding.

    Attributes:
        positions: int32 [T, k]: each slot's row, or one past the last if it has no expert.
        slots: int32 [rows]: each row's slot, or one past the last if it is padding.
        bounds: int32 [E + 1]: where each expert's rows start, in blocks.
    """

    positions: jax.Array
    slots: jax.Array
    bounds: jax.Array

    @classmethod
    def of(cls, ids: jax.Array, experts: int) -> Self:
        """An id that is out of range means no expert."""
        _, ranks, _ = order_slots(ids, experts)
        own = jnp.clip(ids.astype(jnp.int32), 0, experts - 1)
        sizes = ((ranks >= 0)[..., None] & (own[..., None] == jnp.arange(experts, dtype=jnp.int32)[None, None])).sum(
            (0, 1), jnp.int32
        )
        bounds = jnp.cumulative_sum(jnp.maximum(-(-sizes // RAGGED_BLOCK), 1), dtype=jnp.int32, include_initial=True)
        shifts = bounds[:-1] * RAGGED_BLOCK - (jnp.cumsum(sizes, dtype=jnp.int32) - sizes)
        count = (ids.size // RAGGED_BLOCK + experts) * RAGGED_BLOCK
        positions = jnp.where(ranks >= 0, ranks + shifts[own], count)
        numbers = jnp.arange(ids.size, dtype=jnp.int32)
        return cls(
            positions, jnp.full(count, ids.size, jnp.int32).at[positions.ravel()].set(numbers, mode="drop"), bounds
        )

    @property
    def groups(self) -> Groups:
        return Groups.of(jnp.diff(self.bounds) * RAGGED_BLOCK, len(self.slots))

    @property
    def expert_of_blocks(self) -> jax.Array:
        """Spare blocks count as the last expert's."""
        return jnp.searchsorted(self.bounds[1:-1], np.arange(len(self.slots) // RAGGED_BLOCK, dtype=np.int32), "right")

    def without_padding(self, y: jax.Array) -> jax.Array:
        """With zeros there. Kernels leave spare rows unwritten."""
        return jnp.where((self.slots < self.positions.size)[:, None], y, jnp.zeros_like(y))

    def from_tokens(self, x: jax.Array) -> jax.Array:
        """[T, width] to [rows, width], with zeros for padding."""
        tokens, k = self.positions.shape
        return _gather(x, jnp.where(self.slots < tokens * k, self.slots // max(k, 1), tokens), self.positions)

    def from_slots(self, values: jax.Array) -> jax.Array:
        """[T, k] to [rows, 1]."""
        return _gather(values.reshape(-1, 1), self.slots, self.positions.reshape(-1, 1))

    def to_slots(self, y: jax.Array) -> jax.Array:
        """[rows, width] to [T, k, width], with zeros for a slot with no expert."""
        return _gather(y, self.positions.ravel(), self.slots[:, None]).reshape(*self.positions.shape, y.shape[1])


@jax.custom_vjp
def _gather(x: jax.Array, index: jax.Array, copies: jax.Array) -> jax.Array:
    """`x[index]`. `copies` has the places of each row of x in that, so the gradient needs no atomic sums."""
    del copies
    return _take(x, index)


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    if not len(x):
        return jnp.zeros((*index.shape, x.shape[1]), x.dtype)
    return x.at[index].get(mode="fill", fill_value=0)


def _pull_back(copies: jax.Array, g: jax.Array) -> tuple[jax.Array, None, None]:
    parts = (_take(g, each).astype(F32) for each in copies.T)
    return functools.reduce(jnp.add, parts, jnp.zeros((len(copies), g.shape[1]), F32)).astype(g.dtype), None, None


_gather.defvjp(lambda x, index, copies: (_take(x, index), copies), _pull_back)
