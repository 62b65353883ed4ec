"""The largest magnitude in a whole array, and the scale that follows from it."""

import math
from collections.abc import Callable

import jax
from jax.experimental import pallas as pl

from jaxq.formats import blocks, scales
from jaxq.formats.bits import from_bits
from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.gpu.tile_map import LARGEST_TILE, Grid, Tiled, TileMap, choose_tile
from jaxq.runtime.padding import Extent


def amax(tiles: TileMap, x: jax.Array, extent: Extent | None = None) -> jax.Array:
    partial = _partial_amax(tiles, False)
    return _reduce(tiles, x, extent, partial, partial)


def outer_scale(tiles: TileMap, x: jax.Array, extent: Extent | None = None, *, format: Format) -> jax.Array:
    partial = _partial_amax(tiles, format.two_level)
    return _reduce(tiles, x, extent, partial, lambda tile: blocks.outer_scale(tile, format, tiles.primitives))


def _partial_amax(tiles: TileMap, finite_only: bool) -> Callable[[jax.Array], jax.Array]:
    return lambda tile: from_bits(scales.amax(tiles.primitives.widen(tile), finite_only=finite_only))


def _reduce(
    tiles: TileMap,
    x: jax.Array,
    extent: Extent | None,
    partial: Callable[[jax.Array], jax.Array],
    final: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Applies `partial` to each tile until the results fit in one, and then `final`. The result has x's rank."""
    is_last = x.size <= LARGEST_TILE and extent is None
    rows, columns = (1, x.size) if is_last else (math.prod(x.shape[:-1]), x.shape[-1])
    tile = (1, pl.next_power_of_2(columns)) if is_last else choose_tile(rows, columns, (1, 1), LARGEST_TILE)
    (results,) = tiles(
        lambda values: [(final if is_last else partial)(values)],
        [Tiled(x.reshape(1, rows, columns))],
        [Tiled(jax.ShapeDtypeStruct((1, pl.cdiv(rows, tile[0]), pl.cdiv(columns, tile[1])), F32), tile)],
        Grid((1, rows, columns), tile, backwards=True),  # The pass that quantizes then starts on what is in the L2.
        name="amax",
        extent=extent,
    )
    return (results if is_last else _reduce(tiles, results, None, partial, final)).reshape((1,) * x.ndim)
