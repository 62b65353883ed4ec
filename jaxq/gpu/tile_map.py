"""Maps a function over the tiles of a stack of matrices: the body of every memory-bound kernel, in either back end."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxq.formats.primitives import Primitives
from jaxq.formats.typing import AnyArray
from jaxq.runtime.device import Device
from jaxq.runtime.padding import Extent

LARGEST_TILE = 128 * 128  # More values than this do not fit a program's registers.
_TILE_VALUES = 4096
_WIDEST_TILE = 1024
_VALUES_PER_WARP = 1024


class Tiled(NamedTuple):
    """An input or output of [stack, rows, columns].

    Attributes:
        array: Or its shape and type.
        step: The values, down and across, that one entry covers. None is the whole axis.
        is_transposed: Whether its rows are the tiles' columns. Its own tiles and `step` are then transposed too.
        member: For an array of [stack, rows, members, columns], which of them.
        gathers: int32 [stack, rows, 1]: the rows to take of an input that is one matrix. -1 gives zeros.
        phase: An output's. Each phase loads the tile anew, mostly from the L1, and so needs fewer registers.

    Only Mosaic GPU knows the last two.
    """

    array: AnyArray
    step: tuple[int | None, int | None] = (1, 1)
    is_transposed: bool = False
    member: int | None = None
    gathers: jax.Array | None = None
    phase: int = 0

    @property
    def sides(self) -> tuple[int, int]:
        return self.array.shape[1], self.array.shape[-1]


@dataclasses.dataclass(frozen=True)
class Grid:
    """The tiles, and the order in which programs take them.

    Attributes:
        shape: [stack, rows, columns].
        tile: Powers of two. Edge tiles are padded with zeros.
        band: So many tiles down run together.
        backwards: From the last tile to the first.
        values_per_warp: Of a tile.
        evicts_first: Whether results should leave the L2 before inputs do.
        residents: If not zero, so many programs stay on each SM, and take tile after tile.
        strip: If not zero, so many tiles across run first, through the whole stack, and then the next.

    Only Mosaic GPU knows the last two.
    """

    shape: tuple[int, ...]
    tile: tuple[int, int]
    band: int = 1
    backwards: bool = False
    values_per_warp: int = _VALUES_PER_WARP
    evicts_first: bool = False
    residents: int = 0
    strip: int = 0

    @property
    def counts(self) -> tuple[int, int]:
        """Of tiles, down and across."""
        return pl.cdiv(self.shape[1], self.tile[0]), pl.cdiv(self.shape[2], self.tile[1])

    @property
    def programs(self) -> int:
        """For each matrix of the stack."""
        return math.prod(self.counts)

    @property
    def warps(self) -> int:
        return max(1, math.prod(self.tile) // self.values_per_warp)

    def block_shape(self, operand: Tiled) -> list[int]:
        sides = self.tile[::-1] if operand.is_transposed else self.tile
        return [1 if step is None else max(1, side // step) for step, side in zip(operand.step, sides, strict=True)]

    def block_index(self, operand: Tiled, program: jax.Array) -> list[jax.Array | int]:
        program = self.programs - 1 - program if self.backwards else program
        band, across = np.int32(math.gcd(self.band, self.counts[0])), np.int32(self.counts[1])
        column, within = lax.div(program, band), lax.rem(program, band)
        axes = list(zip((lax.div(column, across) * band + within, lax.rem(column, across)), self.tile, strict=True))
        return [
            0 if step is None else lax.div(position, np.int32(max(1, step // side)))
            for step, (position, side) in zip(operand.step, axes[::-1] if operand.is_transposed else axes, strict=True)
        ]


class TileMap(Protocol):
    """A back end's way to run a function of tiles, on a device."""

    def __init__(self, device: Device) -> None: ...

    @property
    def primitives(self) -> Primitives: ...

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
        """Stores `function(*input_tiles)` for each tile; or nothing, if the one value of `unless` is above zero.

        Rows of the first input that lie beyond `extent` are not read, and count as zeros.
        """


def on_tiles(kind: type[TileMap], body: Callable[..., object]) -> Callable[..., object]:
    """A `Kernel`'s `run`, of a body whose first argument is the tile map."""
    return lambda *args, device, **options: body(kind(device), *args, **options)


def choose_tile(rows: int, columns: int, block: tuple[int, int], values: int = _TILE_VALUES) -> tuple[int, int]:
    """A tile of whole blocks, wide enough that even a row of its scales fills a memory sector."""
    width = math.gcd(columns, _WIDEST_TILE // 2 if block[1] == 16 else _WIDEST_TILE)
    if width < 64:  # Masks take registers.
        width, values = min(pl.next_power_of_2(columns), 256), values // 4
    width = max(min(width, values // block[0]), block[1])
    return max(min(values // width, pl.next_power_of_2(rows)), block[0]), width
