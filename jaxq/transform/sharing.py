"""Casts an activation once for all the products that read it."""

import dataclasses
from collections.abc import Hashable

import jax
from jax.extend.core import get_opaque_trace_state

from jaxq.training import Recipe, SharedInput, share


@dataclasses.dataclass
class Casts:
    """Those that one call of a function has made so far."""

    recipe: Recipe
    backend: str | None
    # Each entry holds its activation, so that no other can take its id.
    _made: dict[Hashable, tuple[jax.Array, object, SharedInput]] = dataclasses.field(default_factory=dict)

    def of(self, x: jax.Array, view: Hashable, rows: jax.Array) -> SharedInput | jax.Array:
        """`rows` are x as this product sees it, which `view` tells from how another may."""
        if not isinstance(x, jax.core.Tracer):  # Outside jit, the entries would hold memory.
            return rows
        key, trace = (id(x), view), get_opaque_trace_state()
        if key not in self._made or self._made[key][1] != trace:  # What a branch or a loop has made cannot leave it.
            self._made[key] = x, trace, share(rows, recipe=self.recipe, backend=self.backend)
        return dataclasses.replace(self._made[key][2], values=rows)
