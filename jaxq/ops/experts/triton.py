"""The steps of an expert layer around its two products in Pallas Triton, one launch each."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.gpu.tile_map import on_tiles
from jaxq.gpu.triton.launch import inside, launch, load, store
from jaxq.gpu.triton.ptx import primitives_for
from jaxq.gpu.triton.tile_map import TritonTileMap
from jaxq.ops.experts import reference, tiled
from jaxq.ops.experts.activation import for_product
from jaxq.ops.experts.reference import Sorted, add_up, order_slots, sort_keys
from jaxq.ops.experts.tiled import WIDTH
from jaxq.runtime import groups
from jaxq.runtime.device import Device
from jaxq.runtime.kernel import Kernel


def sort_slots(
    x: jax.Array, ids: jax.Array, weights: jax.Array, *, experts: int, format: Format | None, device: Device
) -> Sorted:
    """A program copies a part of a token to its slots' rows. Where slots are few, it finds those by counting."""
    (tokens, k), width = ids.shape, x.shape[1]
    counts_itself = tiled.can_count(ids.size, experts)
    _, positions, sorted_groups = (None, None, None) if counts_itself else order_slots(ids, experts)
    height, tiles = groups.plan(ids.size, experts)
    rows = tiled.rows_for_product(ids.size, width, x.dtype, format)
    parts = pl.cdiv(width, WIDTH)

    def kernel(x_ref: Ref, ids_ref: Ref, weights_ref: Ref, given: Ref, sorted_weights: Ref, *outs: Ref) -> None:
        token, part = pl.program_id(0), pl.program_id(1)
        own, is_own = _up_to(k)
        own += token * k
        if counts_itself:
            slots, is_slot = _up_to(ids.size)
            keys = jnp.where(is_slot, sort_keys(load(ids_ref.at[slots], is_slot), experts), experts)
            own_keys = sort_keys(load(ids_ref.at[own], is_own), experts)
            places = jnp.where(own_keys < experts, tiled.count_before(keys, slots, own_keys, own), -1)

            @pl.when(part == parts)
            def _() -> None:
                positions_ref, tiles_ref, count_ref = outs[len(rows) :]
                store(positions_ref.at[own], places, is_own)
                *fields, count = tiled.plan_tiles(keys, _up_to(experts)[0], own, experts=experts, height=height)
                for index, field in enumerate(fields):  # There are no more tiles than slots.
                    store(tiles_ref.at[index, own], field, is_own & (own < tiles))
                pl.when(token == 0)(lambda: store(count_ref, count[None], None))
        else:
            places = load(given.at[own], is_own)

        is_placed = is_own & (places >= 0)
        places = jnp.where(is_placed, places, ids.size)  # The interpreter writes masked lanes back, over real ones.

        @pl.when(part < parts)
        def _() -> None:
            values = load(x_ref, inside((1, WIDTH), (0, part), (1, width)))
            for ref, value in zip(outs, for_product(values, format, primitives_for(device)), strict=False):
                columns = part * value.shape[1] + jnp.arange(value.shape[1], dtype=jnp.int32)[None]
                copies = jnp.broadcast_to(value, (len(own), value.shape[1]))
                store(ref.at[places[:, None], columns], copies, is_placed[:, None] & (columns < ref.shape[1]))
            store(sorted_weights.at[places], load(weights_ref.at[own], is_own).astype(F32), is_placed & (part == 0))

    plans = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((ids.size,), (3, tiles), (1,)) if counts_itself]
    sorted_weights, *outs = launch(
        kernel,
        [
            (x, pl.BlockSpec((1, WIDTH), lambda token, part: (token, jnp.minimum(part, parts - 1)))),
            *(None if each is None else (each.reshape(-1), pl.BlockSpec()) for each in (ids, weights, positions)),
        ],
        [(each, pl.BlockSpec()) for each in (jax.ShapeDtypeStruct((ids.size,), F32), *rows, *plans)],
        name="sort_slots",
        grid=(tokens, parts + counts_itself),
        device=device,
    )
    if positions is None or sorted_groups is None:
        positions, sorted_groups = outs[-3].reshape(ids.shape), groups.Groups(outs[-2], outs[-1], height)
    return Sorted(outs[: len(rows)], sorted_weights[:, None], positions, sorted_groups)


def combine(
    parts: jax.Array,
    positions: jax.Array,
    keys: jax.Array | None,
    weights: jax.Array | None,
    shared: jax.Array | None,
    *,
    dtype: np.dtype,
    device: Device,
) -> jax.Array:
    (tokens, k), width = positions.shape, parts.shape[1]

    def kernel(parts_ref: Ref, positions_ref: Ref, keys_ref: Ref, weights_ref: Ref, shared_ref: Ref, out: Ref) -> None:
        token, part = pl.program_id(0), pl.program_id(1)
        slots, is_slot = _up_to(k)
        columns = part * WIDTH + jnp.arange(WIDTH, dtype=jnp.int32)
        places, order, factors = (
            None if ref is None else load(ref.at[token, slots], is_slot)
            for ref in (positions_ref, keys_ref, weights_ref)
        )
        assert places is not None
        rows = [
            (load(parts_ref.at[row, columns], (columns < width) & counts), weight, counts)
            for row, weight, counts in tiled.ranked(slots, places, order, factors, k=k)
        ]
        extra = None if shared_ref is None else load(shared_ref, columns < width)
        total = add_up((WIDTH,), rows, extra, dtype, primitives_for(device))
        store(out, total, columns < width)

    tile = pl.BlockSpec((None, WIDTH), lambda token, part: (token, part))
    whole = [None if each is None else (each, pl.BlockSpec()) for each in (parts, positions, keys, weights)]
    return launch(
        kernel,
        [*whole, None if shared is None else (shared, tile)],
        [(jax.ShapeDtypeStruct((tokens, width), dtype), tile)],
        name="combine",
        grid=(tokens, pl.cdiv(width, WIDTH)),
        device=device,
        warps=2,
    )[0]


def _up_to(length: int) -> tuple[jax.Array, jax.Array]:
    """Indices, as many as Triton needs, and which of them are below `length`."""
    numbers = jnp.arange(pl.next_power_of_2(length), dtype=jnp.int32)
    return numbers, numbers < length


KERNELS = {
    reference.sort_slots: Kernel(sort_slots),
    reference.activate: Kernel(on_tiles(TritonTileMap, tiled.activate)),
    reference.combine: Kernel(combine),
}
