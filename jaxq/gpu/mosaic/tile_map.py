"""The tile map in Mosaic GPU."""

import math
from collections.abc import Callable, Sequence

import jax
from jax import Ref

from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import simt
from jaxq.gpu.mosaic.indices import split
from jaxq.gpu.mosaic.ptx import THREADS, WARP
from jaxq.gpu.mosaic.simt import REGISTER, Layout, Window
from jaxq.gpu.mosaic.simt.layout import bits
from jaxq.gpu.tile_map import Grid, Tiled
from jaxq.runtime.device import Device
from jaxq.runtime.padding import WITHIN_EXTENT, Extent

# For a tile that is also stored transposed: the places of 128 columns, and the lanes of the rows.
_ACROSS, _DOWN = (6, 5, 1, 0, REGISTER, REGISTER, REGISTER), (4, 3, 2)
# Mosaic lets ptxas take so many registers that few CTAs fit an SM, so each fetches for one that is so many values on.
_AHEAD = 2**21


class MosaicTileMap:
    def __init__(self, device: Device) -> None:
        self._device, self.primitives = device, simt.primitives_for(device)

    def __call__(
        self,
        function: Callable[..., Sequence[jax.Array]],
        inputs: Sequence[Tiled | None],
        outputs: Sequence[Tiled],
        grid: Grid,
        *,
        name: str,
        unless: jax.Array | None = None,
        extent: Extent | None = None,
    ) -> list[jax.Array]:
        threads = max(THREADS, WARP * grid.warps)
        layout, programs = _layout(grid, threads, outputs), grid.shape[0] * grid.programs
        fetched = [index for index, each in enumerate(inputs) if each and each.step == (1, 1)]
        ahead = _AHEAD // (math.prod(grid.tile) * max(1, len(fetched)))

        def kernel(cta: simt.Cta, program: jax.Array, refs: PyTree, out_refs: Sequence[Ref]) -> None:
            real_rows = None if extent is None else simt.load(cta, Window(refs[2]), Layout(())).scalar

            def window(operand: Tiled, index: int, program: jax.Array) -> Window:
                whole = _window(operand, refs[0][index], grid, program)
                return whole if index or real_rows is None else whole._replace(height=real_rows - whole.row)

            def prefetch() -> None:
                for index, operand in enumerate(inputs):
                    if operand and index in fetched:
                        simt.prefetch(cta, window(operand, index, program + ahead), layout)

            def map_tile() -> None:
                tiles = [
                    operand and simt.load(cta, window(operand, index, program), _part(layout, operand, grid))
                    for index, operand in enumerate(inputs)
                ]
                if fetched and ahead < programs:
                    cta.when(program + ahead < programs, prefetch)
                for operand, ref, tile in zip(outputs, out_refs, simt.apply(cta, function, *tiles), strict=True):
                    simt.store(_window(operand, ref, grid, program), tile, evicts_first=grid.evicts_first)

            if refs[1] is None:
                map_tile()
            else:
                cta.when(~(simt.load(cta, Window(refs[1]), Layout(())).scalar > 0), map_tile)

        arrays = [each and each.array.reshape(*each.array.shape[:2], -1) for each in inputs]
        return simt.launch(
            kernel,
            (arrays, None if unless is None else unless.reshape(1), extent and extent.length),
            [each.array for each in outputs],
            name=name + WITHIN_EXTENT if extent else name,
            programs=programs,
            device=self._device,
            threads=threads,
        )


def _layout(grid: Grid, threads: int, outputs: Sequence[Tiled]) -> Layout:
    """The more neighbours a thread has, the fewer repeat the work on a scale. But its store must be one instruction."""
    down = (*range(bits(threads) - 1, bits(THREADS) - 1, -1), *_DOWN)
    if (
        any(each.is_transposed for each in outputs)
        and grid.tile[1] == 2 ** len(_ACROSS)
        and grid.tile[0] >= 4 << len(down)
    ):
        # A thread has 4 rows or more of 8 values, so that a warp's stores fill whole sectors of the transpose too.
        return Layout(((*down, *[REGISTER] * (bits(grid.tile[0]) - len(down))), _ACROSS))
    run = min(16 * (each.step[1] or grid.tile[1]) // each.array.dtype.itemsize for each in outputs)
    return Layout.strided(grid.tile, threads, min(max(run, 4), 16))


def _part(layout: Layout, operand: Tiled, grid: Grid) -> Layout:
    """An entry lies with the values that it covers."""
    axes = (layout.transposed() if operand.is_transposed else layout).axes
    return Layout(
        tuple(places[: side.bit_length() - 1] for places, side in zip(axes, grid.block_shape(operand), strict=True))
    )


def _window(operand: Tiled, ref: Ref, grid: Grid, program: jax.Array) -> Window:
    layer, program = split(program, grid.programs) if grid.shape[0] > 1 else (0, program)
    (rows, columns), (height, width) = operand.sides, grid.block_shape(operand)
    down, across = grid.block_index(operand, program)
    return Window(
        ref,
        row=down * height + (layer * rows if ref.shape[0] > 1 else 0),
        column=across * width + (operand.member or 0) * columns,
        height=rows - down * height if rows % height else None,
        width=columns - across * width if columns % width else None,
        multiple=columns,
    )
