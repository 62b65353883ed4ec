"""A matrix and its transpose in FP8, from one read; and the pass that finds their scales."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxq.formats.bits import from_bits, to_bits
from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.gpu.tile_map import Grid, Tiled, TileMap
from jaxq.ops.quantize import reference
from jaxq.ops.quantize.reference import Outers, Parts, Producer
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
    return _maxima(tiles, [x], reference.itself, needless, extent)[0]


def produced_maxima(
    tiles: TileMap, operands: Sequence[jax.Array], *, producer: Producer
) -> list[tuple[jax.Array, jax.Array]]:
    return _maxima(tiles, operands, producer, None, None)


def cast(
    tiles: TileMap,
    x: jax.Array,
    outers: Outers,
    extent: Extent | None = None,
    *,
    formats: tuple[Format | None, Format | None],
    measures: bool,
) -> tuple[Parts | None, Parts | None, jax.Array | None]:
    return _cast(tiles, [x], [outers], reference.itself, formats, measures, extent)[0]


def produced_cast(
    tiles: TileMap,
    operands: Sequence[jax.Array],
    outers: Sequence[Outers],
    *,
    producer: Producer,
    formats: tuple[Format | None, Format | None],
) -> list[tuple[Parts | None, Parts | None]]:
    return [each[:2] for each in _cast(tiles, operands, outers, producer, formats, False, None)]


def _maxima(
    tiles: TileMap, operands: Sequence[jax.Array], producer: Producer, needless: jax.Array | None, extent: Extent | None
) -> list[tuple[jax.Array, jax.Array]]:
    grid = _grid(operands[0])

    def of_tiles(*own: jax.Array) -> list[jax.Array]:
        tops = reference.produced_maxima(own, producer=producer, primitives=tiles.primitives)
        return [each for rows, columns in tops for each in (rows.reshape(1, _SIDE), columns)]

    outputs = [
        Tiled(jax.ShapeDtypeStruct((1, grid.counts[1 - axis], length), jnp.int32), (_SIDE, 1), axis == 0)
        for axis, length in enumerate(operands[0].shape)
    ]
    count = len(jax.eval_shape(producer, *[jax.ShapeDtypeStruct((), F32)] * len(operands)))
    tops = tiles(of_tiles, _inputs(operands), outputs * count, grid, name="maxima", unless=needless, extent=extent)
    return [(rows[0].max(0)[:, None], columns.max(1)) for rows, columns in zip(tops[::2], tops[1::2], strict=True)]


def _cast(
    tiles: TileMap,
    operands: Sequence[jax.Array],
    outers: Sequence[Outers],
    producer: Producer,
    formats: tuple[Format | None, Format | None],
    measures: bool,
    extent: Extent | None,
) -> list[tuple[Parts | None, Parts | None, jax.Array | None]]:
    x = operands[0]
    grid = dataclasses.replace(_cast_grid(operands, formats), evicts_first=True)  # The L2 keeps what amax has read.
    # Ragged rows are stored in short pieces, which the transpose pairs differently. ptxas 13 can crash on that.
    options = {"measures": measures, "primitives": tiles.primitives, "reuses_codes": x.shape[1] % 8 == 0}

    def parts(side: int) -> list[Tiled]:
        """The outputs for a matrix (side 0) or its transpose. A scale that is given is not stored again."""
        format, shape = formats[side], (1, *(x.shape[::-1] if side else x.shape))
        if format is None:
            return []
        codes = Tiled(jax.ShapeDtypeStruct(shape, format.codes_dtype), is_transposed=bool(side))
        scales = Tiled(jax.ShapeDtypeStruct(format.scales_shape(shape), F32), format.block, bool(side))
        return [codes] if outers[0][side] is not None else [codes, scales]

    def of_tiles(*own: jax.Array) -> list[jax.Array]:
        matrices, scales = producer(*map(tiles.primitives.widen, own[: len(operands)])), own[len(operands) :]
        stored = []
        for matrix, *pair in zip(matrices, scales[::2], scales[1::2], strict=True):
            *sides, amax = reference.cast(matrix, pair, formats=formats, **options)  # type: ignore[arg-type]
            stored += [part for side, each in enumerate(sides) for part in (each or ())[: len(parts(side))]]
            stored += [] if amax is None else [amax]
        return stored

    given = [
        None if outer is None or format is None else Tiled(outer[None], format.block, bool(side))
        for pair in outers
        for side, (outer, format) in enumerate(zip(pair, formats, strict=True))
    ]
    amaxes = [Tiled(jax.ShapeDtypeStruct((1, *grid.counts), F32), grid.tile)] if measures else []
    outputs = [*parts(0), *parts(1), *amaxes] * len(outers)
    arrays = (
        each[0] for each in tiles(of_tiles, [*_inputs(operands), *given], outputs, grid, name="cast", extent=extent)
    )

    def collect(pair: Outers) -> tuple[Parts | None, Parts | None, jax.Array | None]:
        first, second = (
            (next(arrays), next(arrays) if outer is None else outer) if format else None
            for format, outer in zip(formats, pair, strict=True)
        )
        return first, second, from_bits(to_bits(next(arrays)).max(keepdims=True)) if measures else None

    return list(map(collect, outers))


def _inputs(operands: Sequence[jax.Array]) -> list[Tiled]:
    """The first has the whole shape."""
    rows, columns = operands[0].shape
    return [
        Tiled(each[None], (1 if len(each) == rows else None, 1 if each.shape[1] == columns else None))
        for each in operands
    ]


def _grid(x: jax.Array) -> Grid:
    return Grid((1, *x.shape), (_SIDE, _SIDE), values_per_warp=_VALUES_PER_WARP)


def _cast_grid(operands: Sequence[jax.Array], formats: tuple[Format | None, Format | None]) -> Grid:
    """With several matrices in its registers, only a smaller tile lets one CTA load while another computes."""
    x = operands[0]
    if sum(each.shape == x.shape for each in operands) == 1 or any(each and each.block[1] for each in formats):
        return dataclasses.replace(_grid(x), band=_BAND)
    return Grid((1, *x.shape), (_SIDE // 4, _SIDE), band=4 * _BAND)
