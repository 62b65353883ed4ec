"""Maps a function over the tiles of a stack of matrices: the body of every memory-bound kernel."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Ref, lax
from jax.experimental import pallas as pl

from jaxq.formats.typing import AnyArray
from jaxq.gpu.triton.launch import inside, launch, load, store
from jaxq.runtime.device import Device

LARGEST_TILE = 128 * 128  # More values than this do not fit a program's registers.
_TILE_VALUES = 4096
_WIDEST_TILE = 1024
_VALUES_PER_WARP = 1024


class Tiled(NamedTuple):
    """An input or output of [stack, rows, columns], of which one entry covers `step` values; None is the whole axis."""

    array: AnyArray
    step: tuple[int | None, int | None] = (1, 1)


def choose_tile(rows: int, columns: int, block: tuple[int, int], values: int = _TILE_VALUES) -> tuple[int, int]:
    """A tile of whole blocks, wide enough that even a row of its scales fills a memory sector."""
    width = math.gcd(columns, _WIDEST_TILE // 2 if block[1] == 16 else _WIDEST_TILE)
    if width < 64:  # Masks take registers.
        width, values = min(pl.next_power_of_2(columns), 256), values // 4
    width = max(min(width, values // block[0]), block[1])
    return max(min(values // width, pl.next_power_of_2(rows)), block[0]), width


def map_tiles(
    function: Callable[..., Sequence[jax.Array]],
    inputs: Sequence[Tiled | None],
    outputs: Sequence[Tiled],
    *,
    name: str,
    shape: tuple[int, ...],
    tile: tuple[int, int],
    device: Device,
    backwards: bool = False,
) -> list[jax.Array]:
    """Stores `function(*input_tiles)` for each tile of `shape`. Edge tiles are padded with zeros."""
    stack, rows, columns = shape
    across = pl.cdiv(columns, tile[1])
    programs = pl.cdiv(rows, tile[0]) * across

    def block_shape(operand: Tiled) -> list[int]:
        return [1 if step is None else max(1, side // step) for step, side in zip(operand.step, tile, strict=True)]

    def block_index(operand: Tiled, program: jax.Array) -> list[jax.Array | int]:
        program = programs - 1 - program if backwards else program
        positions = lax.div(program, np.int32(across)), lax.rem(program, np.int32(across))
        return [
            0 if step is None else lax.div(position, np.int32(max(1, step // side)))
            for position, step, side in zip(positions, operand.step, tile, strict=True)
        ]

    def spec(operand: Tiled) -> tuple[AnyArray, pl.BlockSpec]:
        is_stacked = operand.array.shape[0] > 1
        return operand.array, pl.BlockSpec(
            (None, *block_shape(operand)),
            lambda program, layer: (layer if is_stacked else 0, *block_index(operand, program)),
        )

    def kernel(*refs: Ref) -> None:
        def mask(operand: Tiled) -> jax.Array | None:
            return inside(block_shape(operand), block_index(operand, pl.program_id(0)), operand.array.shape[1:])

        tiles = [operand and load(ref, mask(operand)) for operand, ref in zip(inputs, refs, strict=False)]
        for operand, ref, value in zip(outputs, refs[len(inputs) :], function(*tiles), strict=True):
            store(ref, value, mask(operand))

    return launch(
        kernel,
        [None if operand is None else spec(operand) for operand in inputs],
        [spec(operand) for operand in outputs],
        name=name,
        grid=(programs, stack),
        device=device,
        warps=max(1, math.prod(tile) // _VALUES_PER_WARP),
    )
