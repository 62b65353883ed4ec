"""The largest magnitude in a whole array, and the scale that follows from it."""

import math
from collections.abc import Callable

import jax
from jax.experimental import pallas as pl

from jaxq.formats import blocks, scales
from jaxq.formats.bits import from_bits
from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.gpu.triton.ptx import primitives_for
from jaxq.gpu.triton.tile_map import LARGEST_TILE, Tiled, choose_tile, map_tiles
from jaxq.runtime.device import Device


def amax(x: jax.Array, *, device: Device) -> jax.Array:
    partial = _partial_amax(False, device)
    return _reduce(x, partial, partial, device)


def outer_scale(x: jax.Array, *, format: Format, device: Device) -> jax.Array:
    partial = _partial_amax(format.two_level, device)
    return _reduce(x, partial, lambda tile: blocks.outer_scale(tile, format, primitives_for(device)), device)


def _partial_amax(finite_only: bool, device: Device) -> Callable[[jax.Array], jax.Array]:
    return lambda tile: from_bits(scales.amax(primitives_for(device).widen(tile), finite_only=finite_only))


def _reduce(
    x: jax.Array, partial: Callable[[jax.Array], jax.Array], final: Callable[[jax.Array], jax.Array], device: Device
) -> jax.Array:
    """Applies `partial` to each tile until the results fit in one, and then `final`. The result has x's rank."""
    is_last = x.size <= LARGEST_TILE
    rows, columns = (1, x.size) if is_last else (math.prod(x.shape[:-1]), x.shape[-1])
    tile = (1, pl.next_power_of_2(columns)) if is_last else choose_tile(rows, columns, (1, 1), LARGEST_TILE)
    (results,) = map_tiles(
        lambda values: [(final if is_last else partial)(values)],
        [Tiled(x.reshape(1, rows, columns))],
        [Tiled(jax.ShapeDtypeStruct((1, pl.cdiv(rows, tile[0]), pl.cdiv(columns, tile[1])), F32), tile)],
        name="amax",
        shape=(1, rows, columns),
        tile=tile,
        device=device,
        backwards=True,  # The pass that quantizes then starts on what is still in the L2.
    )
    return (results if is_last else _reduce(results, partial, final, device)).reshape((1,) * x.ndim)
