"""What the expert layer's kernels compute on a program's tiles, in either back end."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.gpu.tile_map import Grid, Tiled, TileMap, choose_tile
from jaxq.ops.experts.activation import gated, stays_packed
from jaxq.ops.experts.variants import ExpertVariant
from jaxq.runtime import groups

WIDTH = 1024  # Of a token, for one program.
_MOST_COMPARISONS = 2**15  # Of slots with experts, in one program.


def activate(
    tiles: TileMap, gate_up: jax.Array, weights: jax.Array | None, *, variant: ExpertVariant
) -> list[jax.Array]:
    (rows, _, width), format = gate_up.shape, variant.act_format
    block = (format and format.block[1]) or 1
    halves = [Tiled(gate_up[None], member=member) for member in range(2)]
    outputs = [
        Tiled(each.update(shape=(1, *each.shape)), step)
        for each, step in zip(rows_for_product(rows, width, gate_up.dtype, format), ((1, 1), (1, block)), strict=False)
    ]
    results = tiles(
        lambda gate, up, factors: gated(gate, up, factors, variant, gate_up.dtype, tiles.primitives),
        [*halves, None if weights is None else Tiled(weights[None], (1, None))],
        outputs,
        Grid((1, rows, width), choose_tile(rows, width, (1, block), 2048), values_per_warp=512),
        name="activate",
    )
    return [each[0] for each in results]


def rows_for_product(rows: int, width: int, dtype: np.dtype, format: Format | None) -> list[jax.ShapeDtypeStruct]:
    if format is None or not stays_packed(format):
        return [jax.ShapeDtypeStruct((rows, width), dtype)]
    shapes = ((rows, width), format.codes_dtype), (format.scales_shape((rows, width)), F32)
    return [jax.ShapeDtypeStruct(*each) for each in shapes]


def can_count(slots: int, experts: int) -> bool:
    """Whether each program finds its slots' rows by itself. If not, XLA sorts."""
    return pl.next_power_of_2(slots) * pl.next_power_of_2(experts) <= _MOST_COMPARISONS


def count_before(keys: jax.Array, slots: jax.Array, own_keys: jax.Array, own: jax.Array) -> jax.Array:
    """For each of `own`, how many of the slots come before it, by key and then by number."""
    is_before = (keys[None] < own_keys[:, None]) | ((keys[None] == own_keys[:, None]) & (slots[None] < own[:, None]))
    return is_before.sum(1, jnp.int32)


def plan_tiles(
    keys: jax.Array, numbers: jax.Array, own: jax.Array, *, experts: int, height: int
) -> tuple[jax.Array, ...]:
    """`groups.cut` for the tiles `own`, from all slots' keys. `numbers` count the experts, and go on past them."""
    sizes = jnp.where(numbers < experts, (keys[:, None] == numbers[None]).sum(0, jnp.int32), np.int32(0))
    return groups.cut(sizes, jnp.cumsum(sizes, dtype=jnp.int32), numbers, own, height)


def ranked(
    slots: jax.Array, places: jax.Array, keys: jax.Array | None, weights: jax.Array | None, *, k: int
) -> list[tuple[jax.Array, jax.Array | None, jax.Array]]:
    """A token's k slots by ascending key: each one's row, its weight, and whether it counts."""
    keys = places if keys is None else keys
    ranks = count_before(jnp.where(slots < k, keys, np.iinfo(np.int32).max), slots, keys, slots)

    def pick(values: jax.Array, rank: int) -> jax.Array:
        return lax.select((ranks == rank) & (slots < k), values, jnp.zeros_like(values)).sum(dtype=values.dtype)

    return [
        (
            jnp.maximum(pick(places, rank), 0),
            None if weights is None else pick(weights.astype(F32), rank),
            pick(keys, rank) >= 0,
        )
        for rank in range(k)
    ]
