"""The steps of an expert layer around its two products, one launch each."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.gpu.triton.launch import inside, launch, load, store
from jaxq.gpu.triton.ptx import primitives_for
from jaxq.gpu.triton.tile_map import choose_tile
from jaxq.ops.experts import reference
from jaxq.ops.experts.activation import for_product, gated, stays_packed
from jaxq.ops.experts.reference import Sorted, add_up, order_slots, sort_keys
from jaxq.ops.experts.variants import ExpertVariant
from jaxq.runtime import groups
from jaxq.runtime.device import Device
from jaxq.runtime.kernel import Kernel

_MOST_COMPARISONS = 2**15  # Of slots with experts, in one program. Beyond that, XLA sorts.
_WIDTH = 1024  # Of a token, for one program.


def sort_slots(
    x: jax.Array, ids: jax.Array, weights: jax.Array, *, experts: int, format: Format | None, device: Device
) -> Sorted:
    """A program copies a part of a token to its slots' rows. Where slots are few, it finds those by counting."""
    (tokens, k), width = ids.shape, x.shape[1]
    counts_itself = pl.next_power_of_2(ids.size) * pl.next_power_of_2(experts) <= _MOST_COMPARISONS
    _, positions, sorted_groups = (None, None, None) if counts_itself else order_slots(ids, experts)
    height, tiles = groups.plan(ids.size, experts)
    rows = _rows_for_product(ids.size, width, x.dtype, format)
    parts = pl.cdiv(width, _WIDTH)

    def kernel(x_ref: Ref, ids_ref: Ref, weights_ref: Ref, given: Ref, sorted_weights: Ref, *outs: Ref) -> None:
        token, part = pl.program_id(0), pl.program_id(1)
        own, is_own = _up_to(k)
        own += token * k
        if counts_itself:
            slots, is_slot = _up_to(ids.size)
            keys = jnp.where(is_slot, sort_keys(load(ids_ref.at[slots], is_slot), experts), experts)
            own_keys = sort_keys(load(ids_ref.at[own], is_own), experts)[:, None]
            is_before = (keys[None] < own_keys) | ((keys[None] == own_keys) & (slots[None] < own[:, None]))
            places = jnp.where(own_keys.sum(1, jnp.int32) < experts, is_before.sum(1, jnp.int32), -1)

            @pl.when(part == parts)
            def _() -> None:
                positions_ref, tiles_ref, count_ref = outs[len(rows) :]
                store(positions_ref.at[own], places, is_own)
                numbers, is_expert = _up_to(experts)
                sizes = ((keys[:, None] == numbers[None]) & is_expert[None]).sum(0, jnp.int32)
                *fields, count = groups.cut(sizes, jnp.cumsum(sizes, dtype=jnp.int32), own, height)
                for index, field in enumerate(fields):  # There are no more tiles than slots.
                    store(tiles_ref.at[index, own], field, is_own & (own < tiles))
                pl.when(token == 0)(lambda: store(count_ref, count[None], None))
        else:
            places = load(given.at[own], is_own)

        is_placed = is_own & (places >= 0)
        places = jnp.where(is_placed, places, ids.size)  # The interpreter writes masked lanes back, over real ones.

        @pl.when(part < parts)
        def _() -> None:
            values = load(x_ref, inside((1, _WIDTH), (0, part), (1, width)))
            for ref, value in zip(outs, for_product(values, format, primitives_for(device)), strict=False):
                columns = part * value.shape[1] + jnp.arange(value.shape[1], dtype=jnp.int32)[None]
                copies = jnp.broadcast_to(value, (len(own), value.shape[1]))
                store(ref.at[places[:, None], columns], copies, is_placed[:, None] & (columns < ref.shape[1]))
            store(sorted_weights.at[places], load(weights_ref.at[own], is_own).astype(F32), is_placed & (part == 0))

    plans = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((ids.size,), (3, tiles), (1,)) if counts_itself]
    sorted_weights, *outs = launch(
        kernel,
        [
            (x, pl.BlockSpec((1, _WIDTH), lambda token, part: (token, jnp.minimum(part, parts - 1)))),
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


def activate(
    gate_up: jax.Array, weights: jax.Array | None, *, variant: ExpertVariant, device: Device
) -> list[jax.Array]:
    (rows, _, width), format = gate_up.shape, variant.act_format
    block = (format and format.block[1]) or 1
    tile = choose_tile(rows, width, (1, block), 2048)

    def kernel(gate: Ref, up: Ref, weights_ref: Ref, *outs: Ref) -> None:
        index = pl.program_id(0), pl.program_id(1)
        mask = inside(tile, index, (rows, width))
        factors = None if weights_ref is None else load(weights_ref, inside((tile[0], 1), index, (rows, 1)))
        hidden = gated(load(gate, mask), load(up, mask), factors, variant, gate_up.dtype, primitives_for(device))
        for ref, value, result in zip(outs, hidden, results, strict=True):
            store(ref, value, inside(ref.shape, index, result.shape))

    def half(member: int) -> tuple[jax.Array, pl.BlockSpec]:
        return gate_up, pl.BlockSpec((tile[0], None, tile[1]), lambda i, j: (i, member, j))

    results = _rows_for_product(rows, width, gate_up.dtype, format)
    shapes = tile, (tile[0], tile[1] // block)
    return launch(
        kernel,
        [half(0), half(1), None if weights is None else (weights, pl.BlockSpec((tile[0], 1), lambda i, j: (i, 0)))],
        [(result, pl.BlockSpec(shape, lambda i, j: (i, j))) for result, shape in zip(results, shapes, strict=False)],
        name="activate",
        grid=(pl.cdiv(rows, tile[0]), pl.cdiv(width, tile[1])),
        device=device,
    )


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
        columns = part * _WIDTH + jnp.arange(_WIDTH, dtype=jnp.int32)
        places, order, factors = (
            None if ref is None else load(ref.at[token, slots], is_slot)
            for ref in (positions_ref, keys_ref, weights_ref)
        )
        assert places is not None
        order = places if order is None else order
        is_before = (order[None] < order[:, None]) | ((order[None] == order[:, None]) & (slots[None] < slots[:, None]))
        ranks = jnp.where(is_slot, (is_before & is_slot[None]).sum(1, jnp.int32), k)

        def ranked(rank: int) -> tuple[jax.Array, jax.Array | None, jax.Array]:
            def pick(values: jax.Array) -> jax.Array:
                return lax.select(ranks == rank, values, jnp.zeros_like(values)).sum(dtype=values.dtype)

            counts = pick(order) >= 0
            row = load(parts_ref.at[jnp.maximum(pick(places), 0), columns], (columns < width) & counts)
            return row, None if factors is None else pick(factors.astype(F32)), counts

        extra = None if shared_ref is None else load(shared_ref, columns < width)
        total = add_up((_WIDTH,), [ranked(rank) for rank in range(k)], extra, dtype, primitives_for(device))
        store(out, total, columns < width)

    tile = pl.BlockSpec((None, _WIDTH), lambda token, part: (token, part))
    whole = [None if each is None else (each, pl.BlockSpec()) for each in (parts, positions, keys, weights)]
    return launch(
        kernel,
        [*whole, None if shared is None else (shared, tile)],
        [(jax.ShapeDtypeStruct((tokens, width), dtype), tile)],
        name="combine",
        grid=(tokens, pl.cdiv(width, _WIDTH)),
        device=device,
        warps=2,
    )[0]


def _up_to(length: int) -> tuple[jax.Array, jax.Array]:
    """Indices, as many as Triton needs, and which of them are below `length`."""
    numbers = jnp.arange(pl.next_power_of_2(length), dtype=jnp.int32)
    return numbers, numbers < length


def _rows_for_product(rows: int, width: int, dtype: np.dtype, format: Format | None) -> list[jax.ShapeDtypeStruct]:
    if format is None or not stays_packed(format):
        return [jax.ShapeDtypeStruct((rows, width), dtype)]
    shapes = ((rows, width), format.codes_dtype), (format.scales_shape((rows, width)), F32)
    return [jax.ShapeDtypeStruct(*each) for each in shapes]


KERNELS = {
    reference.sort_slots: Kernel(sort_slots),
    reference.activate: Kernel(activate),
    reference.combine: Kernel(combine),
}
