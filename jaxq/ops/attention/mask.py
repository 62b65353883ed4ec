"""Which keys a query attends to. Under every mask that `attention` takes, they are neighbours."""

import dataclasses

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """Its arrays are int32 [batch], or scalars for one sequence.

    Attributes:
        queries: How many of a sequence's queries exist.
        keys: And of its keys.
        offsets: The position of its first query among its keys.
        behind: How many keys before its own position a query sees, or None for all.
        ahead: And after it: 0 is causal.
    """

    queries: jax.Array
    keys: jax.Array
    offsets: jax.Array
    behind: int | None = dataclasses.field(metadata={"static": True})
    ahead: int | None = dataclasses.field(metadata={"static": True})

    def keys_of(self, first: jax.Array, last: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The start and stop of the keys that any query from `first` to `last` sees. The stop may be the lesser."""
        last = jnp.minimum(last, self.queries - 1)
        start = jnp.zeros_like(last) if self.behind is None else jnp.maximum(first + self.offsets - self.behind, 0)
        stop = self.keys if self.ahead is None else jnp.minimum(last + self.offsets + self.ahead + 1, self.keys)
        return start, jnp.where(first <= last, stop, 0)

    def transposed(self) -> "Mask":
        """Its `keys_of` gives the queries that see some keys."""
        return Mask(self.keys, self.queries, -self.offsets, self.ahead, self.behind)
