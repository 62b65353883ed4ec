"""Quantize, dequantize and fake-quantize, for any format whose blocks are powers of two."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jaxq.formats import blocks
from jaxq.formats.dtypes import E8M0
from jaxq.formats.format import Format
from jaxq.formats.primitives import PORTABLE
from jaxq.gpu.tile_map import LARGEST_TILE, Grid, Tiled, TileMap, choose_tile
from jaxq.ops.quantize.reference import tile_scales
from jaxq.runtime.padding import Extent, cleared


def cannot_run(*_args: object, format: Format, **_options: object) -> str | None:
    if format.block[1] is None or _fits_a_program(_block(format)):
        return None
    return f"needs a block of powers of two with at most {LARGEST_TILE} values, not {format.block}"


def quantize(
    tiles: TileMap,
    x: jax.Array,
    outer: jax.Array | None,
    noise: jax.Array | None,
    extent: Extent | None = None,
    *,
    format: Format,
) -> tuple[jax.Array, jax.Array]:
    shape = _as_stack(x.shape, format)
    outer, tile = _plan(x, outer, format)
    per_byte = _codes_per_byte(format)
    codes = jax.ShapeDtypeStruct((*shape[:2], shape[2] // per_byte), format.codes_dtype)
    scales = jax.ShapeDtypeStruct(
        format.scales_shape(shape), jnp.uint8 if format.scale_dtype == E8M0 else format.scale_dtype
    )
    outputs = [Tiled(codes, (1, per_byte))]
    if outer is None or format.two_level:
        outputs.append(Tiled(scales, format.block))

    def quantize_tile(x: jax.Array, outer: jax.Array | None, noise: jax.Array | None) -> list[jax.Array]:
        codes, scales = blocks.encode(x, outer, noise, format, tiles.primitives)
        return [codes.astype(jnp.uint8) if _is_repacked(format) else format.codes.pack(codes), scales][: len(outputs)]

    results = tiles(
        quantize_tile,
        _inputs(x, outer, noise, format),
        outputs,
        Grid(shape, tile),
        name=f"quantize_{format.name}",
        extent=extent,
    )
    packed, block_scales = results if outer is None or format.two_level else (results[0], outer)
    packed = format.codes.pack(packed.astype(jnp.int32)) if _is_repacked(format) else packed
    return packed.reshape(*x.shape[:-1], -1), block_scales.reshape(format.scales_shape(x.shape))


def dequantize(
    tiles: TileMap,
    codes: jax.Array,
    block_scales: jax.Array,
    global_scale: jax.Array | None,
    *,
    format: Format,
    dtype: np.dtype,
) -> jax.Array:
    values_shape = format.values_shape(codes.shape)
    shape = _as_stack(values_shape, format)
    per_byte = _codes_per_byte(format)
    codes = format.codes.unpack(codes).astype(jnp.uint8) if _is_repacked(format) else codes

    def dequantize_tile(codes: jax.Array, scales: jax.Array, outer: jax.Array | None) -> list[jax.Array]:
        codes = codes.astype(jnp.int32) if _is_repacked(format) else format.codes.unpack(codes)
        return [blocks.decode(codes, scales, outer, format, dtype, tiles.primitives)]

    (values,) = tiles(
        dequantize_tile,
        [
            Tiled(codes.reshape(*shape[:2], -1), (1, per_byte)),
            _scales_input(block_scales, values_shape, format),
            _scales_input(global_scale, values_shape, format),
        ],
        [Tiled(jax.ShapeDtypeStruct(shape, dtype))],
        Grid(shape, choose_tile(*shape[1:], (1, 2 * per_byte))),  # Unpacking a lone byte crashes Triton.
        name=f"dequantize_{format.name}",
    )
    return values.reshape(values_shape)


def fake_quantize(
    tiles: TileMap,
    x: jax.Array,
    outer: jax.Array | None,
    noise: jax.Array | None,
    extent: Extent | None = None,
    *,
    format: Format,
    dtype: np.dtype,
    tile: tuple[int, int] | None = None,
) -> jax.Array:
    shape = _as_stack(x.shape, format)
    if tile is None or not _fits_a_program(tile):  # Else each program holds one tile, and finds its scale itself.
        outer, tile = _plan(x, outer if tile is None else tile_scales(cleared(x, extent), format, tile), format)
    primitives = tiles.primitives

    def fake_quantize_tile(x: jax.Array, outer: jax.Array | None, noise: jax.Array | None) -> list[jax.Array]:
        if outer is None and format.two_level:
            outer = blocks.outer_scale(x, format, primitives)
        return [blocks.fake_quantize(x, outer, noise, format, dtype, primitives)]

    (values,) = tiles(
        fake_quantize_tile,
        _inputs(x, outer, noise, format),
        [Tiled(jax.ShapeDtypeStruct(shape, dtype))],
        Grid(shape, tile),
        name=f"fake_quantize_{format.name}",
        extent=extent,
    )
    return values.reshape(x.shape)


def _is_repacked(format: Format) -> bool:
    """A tile's sides are powers of two, so in a kernel 6-bit codes take a byte each, and XLA packs them."""
    return format.codes.bits == 6


def _codes_per_byte(format: Format) -> int:
    return 8 // format.codes.bits


def _block(format: Format) -> tuple[int, int]:
    return format.block[0] or 1, format.block[1] or 1


def _fits_a_program(tile: tuple[int, int]) -> bool:
    return math.prod(tile) <= LARGEST_TILE and all(side == pl.next_power_of_2(side) for side in tile)


def _as_stack(shape: tuple[int, ...], format: Format) -> tuple[int, int, int]:
    """Leading axes become rows, unless blocks span rows."""
    if _block(format)[0] == 1:
        return 1, math.prod(shape[:-1]), shape[-1]
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def _plan(x: jax.Array, outer: jax.Array | None, format: Format) -> tuple[jax.Array | None, tuple[int, int]]:
    """The tile, and the scale that no tile can find by itself."""
    _, rows, columns = _as_stack(x.shape, format)
    height, width = _block(format)
    if outer is None and format.block[1] is None:
        if columns <= LARGEST_TILE:
            width = pl.next_power_of_2(columns)
        else:
            outer = blocks.outer_scale(x, format, PORTABLE)
    return outer, choose_tile(rows, columns, (height, max(width, _codes_per_byte(format))))


def _inputs(x: jax.Array, outer: jax.Array | None, noise: jax.Array | None, format: Format) -> list[Tiled | None]:
    shape = _as_stack(x.shape, format)
    return [
        Tiled(x.reshape(shape)),
        _scales_input(outer, x.shape, format),
        None if noise is None else Tiled(noise.reshape(shape)),
    ]


def _scales_input(scales: jax.Array | None, shape: tuple[int, ...], format: Format) -> Tiled | None:
    """Scales that broadcast against the blocks of an array of `shape`."""
    if scales is None:
        return None
    if scales.size == 1:
        return Tiled(scales.reshape(1, 1, 1), (None, None))
    height, width = _block(format)
    across = scales.shape[-1]
    per_row = jnp.broadcast_to(scales, (*shape[:-2], pl.cdiv(shape[-2], height), across))
    return Tiled(per_row.reshape(_as_stack(shape, format)[0], -1, across), (height, None if across == 1 else width))
