"""A matrix and its transpose in FP8, from one read; and the pass that finds their scales."""

import math

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl

from jaxq.formats.bits import from_bits, to_bits
from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.formats.typing import AnyArray
from jaxq.gpu.triton.launch import inside, launch, load, store
from jaxq.gpu.triton.ptx import primitives_for
from jaxq.ops.quantize import reference
from jaxq.ops.quantize.reference import Parts
from jaxq.runtime.device import Device

_SIDE = 128
_WARPS = 8
_BAND = 4  # So many tiles down run together, which lengthens the transpose's writes.


def cannot_run(*_args: object, formats: tuple[Format | None, ...], **_options: object) -> str | None:
    fits = all(each is None or set(each.block) <= {1, _SIDE, None} for each in formats)
    return None if fits else f"needs blocks whose sides are 1, {_SIDE} or the whole"


def maxima(x: jax.Array, needless: jax.Array | None, *, device: Device) -> tuple[jax.Array, jax.Array]:
    grid = _grid(x)

    def kernel(x_ref: Ref, needless_ref: Ref, rows_ref: Ref, columns_ref: Ref) -> None:
        i, j = pl.program_id(1), pl.program_id(0)

        @pl.when(True if needless_ref is None else ~(needless_ref[0, 0] > 0))
        def _() -> None:
            tile = load(x_ref, inside(x_ref.shape, (i, j), x.shape))
            rows, columns = reference.maxima(tile, None, primitives=primitives_for(device))
            store(rows_ref, rows.reshape(_SIDE), inside((_SIDE,), (i,), x.shape[:1]))
            store(columns_ref, columns.reshape(_SIDE), inside((_SIDE,), (j,), x.shape[1:]))

    rows, columns = launch(
        kernel,
        [
            (x, pl.BlockSpec((_SIDE, _SIDE), lambda j, i: (i, j))),
            None if needless is None else (needless, pl.BlockSpec()),
        ],
        [
            (jax.ShapeDtypeStruct((grid[0], x.shape[0]), jnp.int32), pl.BlockSpec((None, _SIDE), lambda j, i: (j, i))),
            (jax.ShapeDtypeStruct((grid[1], x.shape[1]), jnp.int32), pl.BlockSpec((None, _SIDE), lambda j, i: (i, j))),
        ],
        name="maxima",
        grid=grid,
        device=device,
        warps=_WARPS,
    )
    return rows.max(0)[:, None], columns.max(0)[None]


def cast(
    x: jax.Array,
    outers: tuple[jax.Array | None, jax.Array | None],
    *,
    formats: tuple[Format | None, Format | None],
    measures: bool,
    device: Device,
) -> tuple[Parts | None, Parts | None, jax.Array | None]:
    grid, shapes = _grid(x), (x.shape, x.shape[::-1])
    band = math.gcd(grid[1], _BAND)
    # Ragged rows are stored in short pieces, which the transpose pairs differently. ptxas 13 can crash on that.
    reuses_codes = x.shape[1] % 8 == 0

    def tiled(
        array: AnyArray, side: int, step: tuple[int | None, int | None] = (1, 1)
    ) -> tuple[AnyArray, pl.BlockSpec]:
        """An array that is laid out like x (side 0) or its transpose, with an entry for each `step` of values."""
        block = tuple(1 if each is None else _SIDE // each for each in step)
        return array, pl.BlockSpec(block, lambda i, j, top: _index(array, (top * band + i, j), side))

    def parts(side: int) -> list[tuple[jax.ShapeDtypeStruct, pl.BlockSpec]]:
        """The outputs of a side. A scale that is given is not stored again."""
        format = formats[side]
        if format is None:
            return []
        codes = tiled(jax.ShapeDtypeStruct(shapes[side], format.codes_dtype), side)
        scales = jax.ShapeDtypeStruct(format.scales_shape(shapes[side]), F32)
        return [codes] if outers[side] is not None else [codes, tiled(scales, side, format.block)]

    def kernel(x_ref: Ref, first_ref: Ref, second_ref: Ref, *out_refs: Ref) -> None:
        position, outs = (pl.program_id(2) * band + pl.program_id(0), pl.program_id(1)), iter(out_refs)

        def mask(ref: Ref, array: AnyArray, side: int) -> jax.Array | None:
            return inside(ref.shape, _index(array, position, side), array.shape)

        first, second = (
            None if ref is None else load(ref, mask(ref, outers[side], side))
            for side, ref in enumerate((first_ref, second_ref))
        )
        tile, primitives = load(x_ref, mask(x_ref, x, 0)), primitives_for(device)
        *results, amax = reference.cast(
            tile, (first, second), formats=formats, measures=measures, primitives=primitives, reuses_codes=reuses_codes
        )
        for side, result in enumerate(results):
            for (array, _), value, ref in zip(parts(side), result or (), outs, strict=False):
                store(ref, value, mask(ref, array, side), "evict_first")  # The L2 keeps what amax has read.
        if amax is not None:
            store(next(outs), amax, None)

    amaxes = [tiled(jax.ShapeDtypeStruct(grid[::-1], F32), 0, (_SIDE, _SIDE))] if measures else []
    given = [
        None if outer is None or format is None else tiled(outer, side, format.block)
        for side, (outer, format) in enumerate(zip(outers, formats, strict=True))
    ]
    outputs = [*parts(0), *parts(1), *amaxes]
    arrays = iter(
        launch(
            kernel,
            [tiled(x, 0), *given],
            outputs,
            name="cast",
            grid=(band, grid[0], grid[1] // band),
            device=device,
            warps=_WARPS,
        )
    )
    first, second = (
        (next(arrays), next(arrays) if outer is None else outer) if format else None
        for format, outer in zip(formats, outers, strict=True)
    )
    return first, second, from_bits(to_bits(next(arrays)).max(keepdims=True)) if measures else None


def _grid(x: jax.Array) -> tuple[int, int]:
    """Across, and then down, so that programs that run together read whole rows."""
    return pl.cdiv(x.shape[1], _SIDE), pl.cdiv(x.shape[0], _SIDE)


def _index(
    array: jax.Array | jax.ShapeDtypeStruct, position: tuple[jax.Array, jax.Array], side: int
) -> tuple[jax.Array | int, ...]:
    """An axis of length one is every tile's."""
    return tuple(
        0 if length == 1 else each for length, each in zip(array.shape, position[:: 1 - 2 * side], strict=True)
    )
