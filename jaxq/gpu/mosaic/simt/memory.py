"""Tiles to and from global memory, in runs of up to 16 bytes."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref

from jaxq.gpu.mosaic.ptx import I32
from jaxq.gpu.mosaic.simt import words
from jaxq.gpu.mosaic.simt.cta import Cta, Runs
from jaxq.gpu.mosaic.simt.layout import REGISTER, Layout, register_offsets, thread_offset
from jaxq.gpu.mosaic.simt.tile import Tile

_WIDEST_RUN = 16


class Window(NamedTuple):
    """Where a tile of [rows, columns] or [columns] lies in an array, whose leading axes count as rows.

    Attributes:
        ref: The array.
        row: The tile's top row. It may differ between threads.
        column: Its left column.
        height: How many of its rows exist; by default all.
        width: And of its columns.
        multiple: Divides `width`, and the index at which each row starts. By default the array's width does, or the
            tile's if that is less.
    """

    ref: Ref
    row: jax.Array | int = 0
    column: jax.Array | int = 0
    height: jax.Array | int | None = None
    width: jax.Array | int | None = None
    multiple: int | None = None


def load(cta: Cta, window: Window, layout: Layout) -> Tile:
    """What does not exist is zero."""
    runs, dtype = _runs(cta, window, layout), window.ref.dtype
    registers = words.unpacked(cta, cta.load(runs), dtype, runs.length // runs.words)
    return Tile(cta, layout, dtype, words.reinterpreted(registers, dtype))


def load_words(cta: Cta, window: Window, layout: Layout) -> jax.Array:
    """The same as a fragment, still packed."""
    return cta.load(_runs(cta, window, layout))


def prefetch(cta: Cta, window: Window, layout: Layout) -> None:
    cta.prefetch(_runs(cta, window, layout))


def load_rows(cta: Cta, windows: Sequence[Window], layout: Layout) -> Tile:
    """A gather: each of this thread's rows comes from a window of its own."""
    rows = [load(cta, each, Layout(layout.axes[1:])).registers for each in windows]
    return Tile(cta, layout, windows[0].ref.dtype, cta.take(rows, range(len(rows) * cta.count(rows[0]))))


def store(window: Window, tile: Tile, *, evicts_first: bool = False) -> None:
    assert tile.dtype == window.ref.dtype
    cta, places = tile.cta, tile.layout.places
    tile = tile.moved(tile.layout.with_places(REGISTER if place is None else place for place in places))
    runs = _runs(cta, window, tile.layout)
    if spare := cta.threads - 1 - sum(1 << place for place in places if isinstance(place, int)):
        height = np.int32(2**30) if runs.height is None else runs.height
        runs = runs._replace(height=jnp.where(cta.thread & spare == 0, height, np.int32(0)))  # One copy is enough.
    packed = words.packed(cta, words.reinterpreted(tile.registers, I32), tile.dtype, runs.length // runs.words)
    cta.store(runs, packed, evicts_first=evicts_first)


def _runs(cta: Cta, window: Window, layout: Layout) -> Runs:
    *_, rows, columns = (), (), *layout.axes
    neighbours = 2 ** len(list(itertools.takewhile(lambda place: place == REGISTER, reversed(columns))))
    length = math.gcd(neighbours, _WIDEST_RUN // window.ref.dtype.itemsize, window.multiple or window.ref.shape[-1])
    down, across = thread_offset(rows, cta.thread), thread_offset(columns, cta.thread)
    return Runs(
        window.ref,
        window.row + down,
        window.column + across,
        list(itertools.product(register_offsets(rows), register_offsets(columns)[::length])),
        length,
        None if window.height is None else window.height - down,
        None if window.width is None else window.width - across,
    )
