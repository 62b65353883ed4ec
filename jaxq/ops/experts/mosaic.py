"""The steps of an expert layer around its two products in Mosaic GPU, one launch each."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import simt
from jaxq.gpu.mosaic.indices import split
from jaxq.gpu.mosaic.ptx import I32, THREADS
from jaxq.gpu.mosaic.simt import Cta, Layout, Tile, Window
from jaxq.gpu.mosaic.tile_map import MosaicTileMap
from jaxq.gpu.tile_map import on_tiles
from jaxq.ops.experts import reference, tiled
from jaxq.ops.experts.activation import for_product
from jaxq.ops.experts.reference import Sorted, add_up, order_slots, sort_keys
from jaxq.ops.experts.tiled import WIDTH
from jaxq.runtime import groups
from jaxq.runtime.device import Device
from jaxq.runtime.kernel import Kernel

_PART = Layout.strided((1, WIDTH), THREADS, WIDTH // THREADS)


def sort_slots(
    x: jax.Array, ids: jax.Array, weights: jax.Array, *, experts: int, format: Format | None, device: Device
) -> Sorted:
    """A CTA copies a part of a token to its slots' rows. If they count, one more for each token plans the tiles."""
    (tokens, k), width = ids.shape, x.shape[1]
    counts_itself, parts = tiled.can_count(ids.size, experts), pl.cdiv(width, WIDTH)
    _, positions, sorted_groups = (None, None, None) if counts_itself else order_slots(ids, experts)
    height, tiles = groups.plan(ids.size, experts)
    rows = tiled.rows_for_product(ids.size, width, x.dtype, format)

    def kernel(cta: Cta, program: jax.Array, refs: PyTree, outs: Sequence[Ref]) -> None:
        (x_gmem, ids_gmem, weights_gmem, given_gmem), (token, part) = refs, split(program, parts + counts_itself)

        def copy() -> None:
            places = _places(cta, ids_gmem, token, experts) if counts_itself else _of_token(cta, given_gmem, token)
            values = simt.load(cta, Window(x_gmem, token, part * WIDTH, None, width - part * WIDTH), _PART)
            results = simt.apply(cta, lambda x: for_product(x, format, simt.primitives_for(device)), values)
            factors = simt.apply(cta, lambda each: each.astype(F32), _of_token(cta, weights_gmem, token))
            for place, factor in list(zip(places.scalars, factors.scalars, strict=True))[:k]:
                is_placed = (place >= 0).astype(I32)
                for ref, tile in zip(outs[1:], results, strict=False):
                    left = part * tile.layout.shape[1]
                    simt.store(Window(ref, place, left, is_placed, ref.shape[1] - left), tile)
                window = Window(outs[0], place, height=jnp.where(part == 0, is_placed, np.int32(0)))
                simt.store(window, Tile.of_scalar(cta, factor))
            if counts_itself:
                simt.store(Window(outs[-3], token, height=(part == 0).astype(I32), width=k), places)

        def plan() -> None:
            *fields, count = _plan(cta, ids_gmem, token, experts, height)
            for row, field in enumerate(fields):  # There are no more tiles than slots.
                simt.store(Window(outs[-2], row, token * k, None, jnp.minimum(k, tiles - token * k), 1), field)
            simt.store(Window(outs[-1], height=(token == 0).astype(I32)), count)

        cta.when(part < parts, copy)
        if counts_itself:
            cta.when(part == parts, plan)

    plans = [jax.ShapeDtypeStruct(shape, I32) for shape in (ids.shape, (3, tiles), (1,)) if counts_itself]
    sorted_weights, *outs = simt.launch(
        kernel,
        (x, _in_int32(ids, experts) if counts_itself else None, weights, positions),
        [jax.ShapeDtypeStruct((ids.size, 1), F32), *rows, *plans],
        name="sort_slots",
        programs=tokens * (parts + counts_itself),
        device=device,
    )
    if positions is None or sorted_groups is None:
        positions, sorted_groups = outs[-3], groups.Groups(outs[-2], outs[-1], height)
    return Sorted(outs[: len(rows)], sorted_weights, positions, sorted_groups)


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
    across = pl.cdiv(width, WIDTH)

    def kernel(cta: Cta, program: jax.Array, refs: PyTree, outs: Sequence[Ref]) -> None:
        (parts_gmem, shared_gmem, *slots_gmem), (token, part) = refs, split(program, across)
        window = Window(outs[0], token, part * WIDTH, None, width - part * WIDTH if width % WIDTH else None)
        slots = [None if ref is None else _of_token(cta, ref, token) for ref in slots_gmem]
        ranked = simt.apply(cta, functools.partial(tiled.ranked, k=k), Tile.iota(cta, _own(k)), *slots)
        rows = [
            (simt.load(cta, window._replace(ref=parts_gmem, row=row.scalar, height=counts.scalar), _PART), by, counts)
            for row, by, counts in ranked
        ]
        extra = None if shared_gmem is None else simt.load(cta, window._replace(ref=shared_gmem), _PART)
        total = functools.partial(add_up, _PART.shape, dtype=dtype, primitives=simt.primitives_for(device))
        simt.store(window, simt.apply(cta, total, rows, extra))

    inputs, out = (parts, shared, positions, keys, weights), jax.ShapeDtypeStruct((tokens, width), dtype)
    return simt.launch(kernel, inputs, [out], name="combine", programs=tokens * across, device=device)[0]


def _own(k: int) -> Layout:
    """Every thread has all of a token's slots."""
    return Layout.in_registers([pl.next_power_of_2(k)])


def _of_token(cta: Cta, ref: Ref, token: jax.Array) -> Tile:
    return simt.load(cta, Window(ref, token, width=ref.shape[1]), _own(ref.shape[1]))


def _all_keys(cta: Cta, ids_gmem: Ref, layout: Layout, experts: int) -> Tile:
    def keys(slots: jax.Array, ids: jax.Array) -> jax.Array:
        return jnp.where(slots < ids_gmem.size, sort_keys(ids, experts), experts)

    ids = simt.load(cta, Window(ids_gmem, width=ids_gmem.size, multiple=ids_gmem.size), layout)
    return simt.apply(cta, keys, Tile.iota(cta, layout), ids)


def _places(cta: Cta, ids_gmem: Ref, token: jax.Array, experts: int) -> Tile:
    """The rows of a token's slots, or -1."""

    def places(keys: jax.Array, slots: jax.Array, own_ids: jax.Array, own: jax.Array, first: jax.Array) -> jax.Array:
        own_keys = sort_keys(own_ids, experts)
        return jnp.where(own_keys < experts, tiled.count_before(keys, slots, own_keys, first + own), -1)

    layout, k = Layout.strided([pl.next_power_of_2(ids_gmem.size)], THREADS), ids_gmem.shape[1]
    every = _all_keys(cta, ids_gmem, layout, experts), Tile.iota(cta, layout)
    own = _of_token(cta, ids_gmem, token), Tile.iota(cta, _own(k)), Tile.of_scalar(cta, token * k)
    return simt.apply(cta, places, *every, *own)


def _plan(cta: Cta, ids_gmem: Ref, token: jax.Array, experts: int, height: int) -> Sequence[Tile]:
    """The tiles that have the numbers of a token's slots, and the count of all."""

    def plan(keys: jax.Array, numbers: jax.Array, own: jax.Array, first: jax.Array) -> Sequence[jax.Array]:
        return tiled.plan_tiles(keys, numbers, first + own, experts=experts, height=height)

    slots, numbers = Layout.strided([pl.next_power_of_2(ids_gmem.size), pl.next_power_of_2(experts)], THREADS).axes
    keys, k = _all_keys(cta, ids_gmem, Layout((slots,)), experts), ids_gmem.shape[1]
    indices = Tile.iota(cta, Layout((numbers,))), Tile.iota(cta, _own(k)), Tile.of_scalar(cta, token * k)
    return simt.apply(cta, plan, keys, *indices)


def _in_int32(ids: jax.Array, experts: int) -> jax.Array:
    return ids if ids.dtype == I32 else sort_keys(ids, experts)


KERNELS = simt.on_any_card(
    {
        reference.sort_slots: Kernel(sort_slots),
        reference.activate: Kernel(on_tiles(MosaicTileMap, tiled.activate)),
        reference.combine: Kernel(combine),
    }
)
