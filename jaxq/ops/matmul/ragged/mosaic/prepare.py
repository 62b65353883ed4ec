"""The pass before a product. To cast, it takes tiles of 128x128, so that one read gives a matrix and its transpose."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic.tile_map import MosaicTileMap
from jaxq.gpu.tile_map import Grid, Tiled
from jaxq.ops.matmul.ragged.reference import Formats, Prepared, Step, prepare_tile
from jaxq.ops.matmul.ragged.rows import BLOCK
from jaxq.ops.quantize.reference import Outers
from jaxq.runtime.device import Device

_STRIP = 512  # Columns of the tokens, which stay in the L2 while every expert gathers them.
_CACHED_BYTES = 2**25  # Up to here, a cast gains nothing by strips.


def prepare(
    inputs: Sequence[jax.Array],
    index: jax.Array | None,
    used: jax.Array | None,
    outers: Sequence[Outers] = (),
    *,
    step: Step,
    forms: Sequence[Formats | np.dtype],
    device: Device,
) -> Prepared:
    tiles, width = MosaicTileMap(device), inputs[0].shape[-1]
    first = Tiled(inputs[0]) if index is None else Tiled(inputs[0][None], gathers=index)
    others = [Tiled(each, (1, 1 if each.shape[-1] == width else None)) for each in inputs[1:]]
    given = [
        None if each is None else Tiled(each, (1, None), is_transposed=bool(side))
        for pair in outers
        for side, each in enumerate(pair)
    ]
    blocks = [jax.ShapeDtypeStruct((BLOCK, BLOCK), each.dtype) for each in inputs]
    of_a_block = jax.eval_shape(functools.partial(step, PORTABLE), *blocks)
    grid = _grid(first, bool(of_a_block.of_columns) or any(isinstance(each, tuple) for each in forms))
    outputs, structure = jax.tree.flatten(_outputs(grid, forms, of_a_block), lambda node: isinstance(node, Tiled))
    # Scales and sums of which a tile has one for each row are stored as a row, so that they are written together.
    sums = len(of_a_block.of_columns)
    is_turned = [each.step[1] == 1 < (each.step[0] or 0) for each in outputs[: len(outputs) - sums]] + [False] * sums

    def of_tile(*values: jax.Array) -> list[jax.Array]:
        own, scales = values[: len(inputs)], values[len(inputs) :]
        pairs = list(zip(scales[::2], scales[1::2], strict=True))
        # Ragged rows are stored in short pieces, which the transpose pairs differently. ptxas 13 can crash on that.
        made = jax.tree.leaves(prepare_tile(tiles.primitives, step, forms, own, pairs, reuses_codes=width % 8 == 0))
        return [each.reshape(1, -1) if turns else each for each, turns in zip(made, is_turned, strict=True)]

    name = getattr(step, "func", step).__name__
    stored = tiles(of_tile, [first, *others, *given], outputs, grid, name=f"prepare_{name}", used=used)
    arrays = [each.mT if turns else each for each, turns in zip(stored, is_turned, strict=True)]
    return jax.tree.unflatten(structure, arrays)


def _grid(first: Tiled, needs_blocks: bool) -> Grid:
    shape = *(first.array if first.gathers is None else first.gathers).shape[:2], first.sides[1]
    grid = Grid(shape, (BLOCK, BLOCK), values_per_warp=2048) if needs_blocks else Grid(shape, (16, 2 * BLOCK))
    if first.gathers is None:
        return grid
    is_cached = needs_blocks and first.array.size * first.array.dtype.itemsize <= _CACHED_BYTES
    # A gather waits for memory twice, so a second program on the SM casts meanwhile.
    return dataclasses.replace(
        grid, evicts_first=True, residents=2 * needs_blocks, strip=0 if is_cached else _STRIP // grid.tile[1]
    )


def _outputs(grid: Grid, forms: Sequence[Formats | np.dtype], of_a_block: Prepared) -> Prepared:
    """So that nothing spills, each matrix that is cast both ways has a phase; with two residents, each way has."""
    (stack, rows, width), (down, across) = grid.shape, grid.counts

    def output(sides: tuple[int, int], dtype: np.dtype, step: PyTree, is_transposed: bool, phase: int) -> Tiled:
        return Tiled(jax.ShapeDtypeStruct((stack, *sides), dtype), step, is_transposed, phase=phase)

    of_rows = functools.partial(output, (across, rows), F32, (grid.tile[1], 1), True)
    of_columns = functools.partial(output, (down, width), F32, (BLOCK, 1), False)

    def parts(format: Format | None, is_transposed: bool, phase: int) -> tuple[Tiled, Tiled] | None:
        if format is None:
            return None
        height, length = (width, rows) if is_transposed else (rows, width)
        codes = output((height, length), format.codes_dtype, (1, 1), is_transposed, phase)
        if format.block[0] == 1:
            return codes, (of_columns if is_transposed else of_rows)(phase)
        return codes, output((pl.cdiv(height, BLOCK), pl.cdiv(length, BLOCK)), F32, grid.tile, is_transposed, phase)

    matrices: list[PyTree] = []
    phase = 0
    for number, form in enumerate(forms):
        phase = number if isinstance(form, tuple) and all(form) else 0
        if isinstance(form, tuple):
            matrices.append((parts(form[0], False, phase), parts(form[1], True, phase + bool(grid.residents))))
        else:
            matrices.append(output((rows, width), form, (1, 1), False, phase))
    return Prepared(
        matrices, [of_rows(phase)] * len(of_a_block.of_rows), [of_columns(phase)] * len(of_a_block.of_columns)
    )
