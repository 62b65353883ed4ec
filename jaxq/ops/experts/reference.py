"""The steps of an expert layer around its two products. A slot is one of a token's k choices of expert."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.formats.primitives import PORTABLE, Primitives
from jaxq.ops.experts.activation import for_product, gated, round_to
from jaxq.ops.experts.variants import ExpertVariant
from jaxq.runtime.groups import Groups


class Sorted(NamedTuple):
    """Slots in the order of their experts, and then of their tokens. Kernels leave rows of no slot unwritten.

    Attributes:
        rows: Each one's token, as `for_product` gives it: [T * k, ...].
        weights: f32 [T * k, 1].
        positions: int32 [T, k]: each slot's row, or -1 if it has no expert.
        groups: Each expert's rows.
    """

    rows: list[jax.Array]
    weights: jax.Array
    positions: jax.Array
    groups: Groups


def sort_slots(x: jax.Array, ids: jax.Array, weights: jax.Array, *, experts: int, format: Format | None) -> Sorted:
    """Of [T, H] and [T, k] twice. An id that is out of range means no expert."""
    order, positions, groups = order_slots(ids, experts)
    rows = [each[order // max(ids.shape[1], 1)] for each in for_product(x, format, PORTABLE)]
    return Sorted(rows, weights.astype(F32).reshape(-1, 1)[order], positions, groups)


def order_slots(ids: jax.Array, experts: int) -> tuple[jax.Array, jax.Array, Groups]:
    """Each row's slot, and `Sorted`'s positions and groups."""
    keys, numbers = sort_keys(ids, experts).reshape(-1), jnp.arange(ids.size, dtype=jnp.int32)
    sorted_keys, order = lax.sort((keys, numbers), num_keys=1)
    positions = jnp.zeros_like(order).at[order].set(jnp.where(sorted_keys < experts, numbers, -1), unique_indices=True)
    sizes = (keys[:, None] == jnp.arange(experts, dtype=jnp.int32)[None, :]).sum(0, jnp.int32)
    return order, positions.reshape(ids.shape), Groups.of(sizes, ids.size)


def sort_keys(ids: jax.Array, experts: int) -> jax.Array:
    """In int32, with `experts` for no expert."""
    ids = ids if ids.dtype.itemsize >= 4 else ids.astype(jnp.int32)
    return jnp.where((ids >= 0) & (ids < experts), ids, experts).astype(jnp.int32)


def activate(gate_up: jax.Array, weights: jax.Array | None, *, variant: ExpertVariant) -> list[jax.Array]:
    """[rows, 2, I] and f32 [rows, 1] to [rows, I], as `for_product` gives it."""
    return gated(gate_up[:, 0], gate_up[:, 1], weights, variant, gate_up.dtype, PORTABLE)


def combine(
    parts: jax.Array,
    positions: jax.Array,
    keys: jax.Array | None,
    weights: jax.Array | None,
    shared: jax.Array | None,
    *,
    dtype: np.dtype,
) -> jax.Array:
    """Adds the rows of `parts` at each token's `positions`, by ascending key, and then `shared`.

    A slot whose key is negative is left out. By default the keys are the positions.
    """
    keys = positions if keys is None else keys
    order = jnp.argsort(keys, axis=1, stable=True)
    positions, keys, weights = jax.tree.map(
        lambda each: jnp.take_along_axis(each, order, 1), (positions, keys, weights)
    )
    rows = [
        (
            parts.at[positions[:, slot]].get(mode="clip"),
            None if weights is None else weights[:, slot, None],
            keys[:, slot, None] >= 0,
        )
        for slot in range(positions.shape[1])
    ]
    return lax.optimization_barrier(add_up((len(positions), parts.shape[1]), rows, shared, dtype, PORTABLE))


def add_up(
    shape: tuple[int, ...],
    parts: list[tuple[jax.Array, jax.Array | None, jax.Array]],
    shared: jax.Array | None,
    dtype: np.dtype,
    primitives: Primitives,
) -> jax.Array:
    """Each part comes with its weight and whether it counts. It is rounded to `dtype`, and they are added in f32."""
    total = jnp.zeros(shape, F32)
    for part, weight, counts in parts:
        value = round_to(part, dtype, primitives)
        total += jnp.where(counts, value if weight is None else value * weight.astype(F32), np.float32(0))
    return (total if shared is None else total + round_to(shared, dtype, primitives)).astype(dtype)


def unsort(rows: jax.Array, positions: jax.Array) -> jax.Array:
    if not rows.size:
        return rows.reshape(*positions.shape, rows.shape[1])
    return rows.at[jnp.where(positions < 0, len(rows), positions)].get(mode="fill", fill_value=0)
