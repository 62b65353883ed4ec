"""The tile map in Mosaic GPU."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Ref, lax

from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import simt
from jaxq.gpu.mosaic.indices import divide, split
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
_IN_COLUMNS = Layout(((4, 3, 2, *[REGISTER] * 4), (7, 6, 5, 1, 0, REGISTER, REGISTER)))  # 16x4 for each of 256 threads.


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
        used: jax.Array | None = None,
    ) -> list[jax.Array]:
        """It also leaves out the matrices of the stack from number `used[0]` on."""
        threads = max(THREADS, WARP * grid.warps)
        programs, phases = grid.shape[0] * grid.programs, sorted({each.phase for each in outputs})
        fetched = [index for index, each in enumerate(inputs) if each and each.step == (1, 1)]
        ahead = grid.residents * self._device.sm_count or _AHEAD // (math.prod(grid.tile) * max(1, len(fetched)))

        def kernel(cta: simt.Cta, turn: jax.Array, refs: PyTree, out_refs: Sequence[Ref]) -> None:
            def scalar(name: str) -> jax.Array:
                return simt.load(cta, Window(refs[name]), Layout(())).scalar

            real_rows = None if extent is None else scalar("extent")
            stop = programs if used is None else scalar("used") * grid.programs
            program = _in_strips(turn, stop, grid)

            def windows(operand: Tiled, index: int, program: jax.Array, layout: Layout) -> list[Window]:
                """One or, for a gather, one for each of this thread's rows."""
                whole = _window(operand, refs["inputs"][index], grid, program)
                if operand.gathers is None:
                    return [whole if index or real_rows is None else whole._replace(height=real_rows - whole.row)]
                table = Tiled(operand.gathers, (1, None))
                rows = simt.load(cta, _window(table, refs["gathers"][index], grid, program), _part(layout, table, grid))
                return [whole._replace(row=row, height=row + 1) for row in rows.scalars]

            def load(operand: Tiled, index: int, layout: Layout) -> simt.Tile:
                own, part = windows(operand, index, program, layout), _part(layout, operand, grid)
                return simt.load(cta, own[0], part) if operand.gathers is None else simt.load_rows(cta, own, part)

            def prefetch(layout: Layout) -> None:
                for index, operand in enumerate(inputs):
                    if operand and index in fetched:
                        for window in windows(operand, index, _in_strips(turn + ahead, stop, grid), layout):
                            simt.prefetch(cta, window, layout if operand.gathers is None else Layout(layout.axes[1:]))

            def map_phase(phase: int) -> None:
                own = [index for index, each in enumerate(outputs) if each.phase == phase]
                layout = (_layout_of_a_resident if grid.residents else _layout)(
                    grid, threads, [outputs[i] for i in own]
                )
                tiles = [operand and load(operand, index, layout) for index, operand in enumerate(inputs)]
                if fetched and ahead < programs and phase == phases[0]:
                    cta.when(turn + ahead < stop, lambda: prefetch(layout))
                results = simt.apply(cta, lambda *tiles: list(map(function(*tiles).__getitem__, own)), *tiles)
                for index, tile in zip(own, results, strict=True):
                    window = _window(outputs[index], out_refs[index], grid, program)
                    simt.store(window, tile, evicts_first=grid.evicts_first)

            def map_tile() -> None:
                for phase in phases:
                    map_phase(phase)

            if unless is None and used is None:
                map_tile()
            else:
                cta.when(turn < stop if unless is None else ~(scalar("unless") > 0), map_tile)

        arrays = {
            "inputs": [each and each.array.reshape(*each.array.shape[:2], -1) for each in inputs],
            "gathers": [each and each.gathers for each in inputs],
            "unless": None if unless is None else unless.reshape(1),
            "extent": extent and extent.length,
            "used": used,
        }
        return simt.launch(
            kernel,
            arrays,
            [each.array for each in outputs],
            name=name + WITHIN_EXTENT if extent else name,
            programs=programs,
            device=self._device,
            threads=threads,
            residents=grid.residents,
        )


def _in_strips(turn: jax.Array, stop: jax.Array | int, grid: Grid) -> jax.Array:
    """The program that takes this turn."""
    across = grid.counts[1]
    if (width := math.gcd(grid.strip, across)) == across:
        return turn
    in_strip = divide(jnp.asarray(stop, jnp.int32), across // width)
    row, column = split(lax.rem(turn, in_strip), width)
    return row * across + lax.div(turn, in_strip) * width + column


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


def _layout_of_a_resident(grid: Grid, threads: int, outputs: Sequence[Tiled]) -> Layout:
    """A phase that stores only one way keeps each run of that way within a warp, and so needs no barrier."""
    ways = {each.is_transposed for each in outputs if each.step == (1, 1)}
    if len(ways) != 1 or (grid.tile, threads) != (_IN_COLUMNS.shape, 256):
        return _layout(grid, threads, outputs)
    return _IN_COLUMNS if ways.pop() else Layout.strided(grid.tile, threads, 16)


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
