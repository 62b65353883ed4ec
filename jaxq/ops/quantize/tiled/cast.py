"""A matrix and its transpose in FP8, from one read; and the pass that finds their scales."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxq.formats.bits import from_bits, to_bits
from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.gpu.tile_map import Grid, Tiled, TileMap
from jaxq.ops.quantize import reference
from jaxq.ops.quantize.reference import Parts
from jaxq.runtime.padding import Extent

_SIDE = 128
_VALUES_PER_WARP = 2048
_BAND = 4  # It lengthens the transpose's writes.


def cannot_run(*_args: object, formats: tuple[Format | None, ...], **_options: object) -> str | None:
    fits = all(each is None or set(each.block) <= {1, _SIDE, None} for each in formats)
    return None if fits else f"needs blocks whose sides are 1, {_SIDE} or the whole"


def maxima(
    tiles: TileMap, x: jax.Array, needless: jax.Array | None, extent: Extent | None = None
) -> tuple[jax.Array, jax.Array]:
    grid = _grid(x)

    def of_tile(tile: jax.Array) -> list[jax.Array]:
        rows, columns = reference.maxima(tile, None, primitives=tiles.primitives)
        return [rows.reshape(1, _SIDE), columns]

    outputs = [
        Tiled(jax.ShapeDtypeStruct((1, grid.counts[1 - axis], x.shape[axis]), jnp.int32), (_SIDE, 1), axis == 0)
        for axis in range(2)
    ]
    rows, columns = tiles(of_tile, [Tiled(x[None])], outputs, grid, name="maxima", unless=needless, extent=extent)
    return rows[0].max(0)[:, None], columns.max(1)


def cast(
    tiles: TileMap,
    x: jax.Array,
    outers: tuple[jax.Array | None, jax.Array | None],
    extent: Extent | None = None,
    *,
    formats: tuple[Format | None, Format | None],
    measures: bool,
) -> tuple[Parts | None, Parts | None, jax.Array | None]:
    grid = dataclasses.replace(_grid(x), band=_BAND, evicts_first=True)  # The L2 keeps what amax has read.
    # Ragged rows are stored in short pieces, which the transpose pairs differently. ptxas 13 can crash on that.
    options = {"measures": measures, "primitives": tiles.primitives, "reuses_codes": x.shape[1] % 8 == 0}

    def parts(side: int) -> list[Tiled]:
        """The outputs for x (side 0) or its transpose. A scale that is given is not stored again."""
        format, shape = formats[side], (1, *(x.shape[::-1] if side else x.shape))
        if format is None:
            return []
        codes = Tiled(jax.ShapeDtypeStruct(shape, format.codes_dtype), is_transposed=bool(side))
        scales = Tiled(jax.ShapeDtypeStruct(format.scales_shape(shape), F32), format.block, bool(side))
        return [codes] if outers[side] is not None else [codes, scales]

    def of_tile(tile: jax.Array, first: jax.Array | None, second: jax.Array | None) -> list[jax.Array]:
        *sides, amax = reference.cast(tile, (first, second), formats=formats, **options)  # type: ignore[arg-type]
        stored = [part for side, own in enumerate(sides) for part in (own or ())[: len(parts(side))]]
        return stored if amax is None else [*stored, amax]

    given = [
        None if outer is None or format is None else Tiled(outer[None], format.block, bool(side))
        for side, (outer, format) in enumerate(zip(outers, formats, strict=True))
    ]
    amaxes = [Tiled(jax.ShapeDtypeStruct((1, *grid.counts), F32), grid.tile)] if measures else []
    results = tiles(
        of_tile, [Tiled(x[None]), *given], [*parts(0), *parts(1), *amaxes], grid, name="cast", extent=extent
    )
    arrays = (each[0] for each in results)
    first, second = (
        (next(arrays), next(arrays) if outer is None else outer) if format else None
        for format, outer in zip(formats, outers, strict=True)
    )
    return first, second, from_bits(to_bits(next(arrays)).max(keepdims=True)) if measures else None


def _grid(x: jax.Array) -> Grid:
    return Grid((1, *x.shape), (_SIDE, _SIDE), values_per_warp=_VALUES_PER_WARP)
