"""Stored tensors in jaxq's layout, for dialects that keep them in another."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxq.checkpoint.shards import Span, Stored

Reader = Callable[[Span | None, Span | None, Sequence[Span]], np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True)
class View(Stored):
    """A tensor whose bytes are rearranged as they are read. `shape` is that of the result."""

    reader: Reader

    @property
    def nbytes(self) -> int:
        start, stop = self.header["data_offsets"]
        return stop - start

    def read(self, rows: Span | None = None, columns: Span | None = None, leading: Sequence[Span] = ()) -> np.ndarray:
        return self.reader(rows, columns, leading)

    def mapped(self) -> np.ndarray:
        return self.read()


def transposed(stored: Stored) -> View:
    *leading, height, width = stored.shape
    return _view(stored, (*leading, width, height), functools.partial(_read_transposed, stored))


def nibbles_swapped(stored: Stored) -> View:
    return mapped_bytes(stored, _swap_nibbles)


def mapped_bytes(stored: Stored, function: Callable[[np.ndarray], np.ndarray]) -> View:
    """As uint8, with a function applied to each byte."""
    shape = (*stored.shape[:-1], stored.shape[-1] * stored.dtype.itemsize)
    view = _view(stored, shape, functools.partial(_read_bytes, stored, function))
    return dataclasses.replace(view, dtype=np.dtype(np.uint8))


def rows(stored: Stored, start: int, count: int) -> View:
    shape = (*stored.shape[:-2], count, stored.shape[-1])
    return _view(stored, shape, functools.partial(_read_rows, stored, start, count))


def rearranged(stored: Stored, shape: tuple[int, ...], arrange: Callable[[np.ndarray], np.ndarray]) -> View:
    """For scales, which are small enough to be read whole for any window."""
    return _view(stored, shape, functools.partial(_read_whole, stored, shape, arrange))


def reshaped(stored: Stored, shape: tuple[int, ...]) -> Stored:
    if isinstance(stored, View) and shape != stored.shape:
        return rearranged(stored, shape, np.asarray)
    return dataclasses.replace(stored, shape=shape)


def _view(stored: Stored, shape: tuple[int, ...], reader: Reader) -> View:
    fields = vars(stored).copy()
    fields.update(shape=shape, reader=reader)
    return View(**fields)


def _read_transposed(stored: Stored, rows: Span | None, columns: Span | None, leading: Sequence[Span]) -> np.ndarray:
    return np.ascontiguousarray(stored.read(columns, rows, leading).mT)


def _swap_nibbles(pairs: np.ndarray) -> np.ndarray:
    return pairs << 4 | pairs >> 4


def _read_bytes(
    stored: Stored,
    function: Callable[[np.ndarray], np.ndarray],
    rows: Span | None,
    columns: Span | None,
    leading: Sequence[Span],
) -> np.ndarray:
    if columns is None:
        return function(stored.read(rows, None, leading).view(np.uint8))
    (left, right), size = columns, stored.dtype.itemsize
    whole = stored.read(rows, (left // size, -(-right // size)), leading).view(np.uint8)
    return function(whole[..., left % size : left % size + right - left])


def _read_rows(
    stored: Stored, start: int, count: int, rows: Span | None, columns: Span | None, leading: Sequence[Span]
) -> np.ndarray:
    top, bottom = rows or (0, count)
    return stored.read((start + top, start + bottom), columns, leading)


def _read_whole(
    stored: Stored,
    shape: tuple[int, ...],
    arrange: Callable[[np.ndarray], np.ndarray],
    rows: Span | None,
    columns: Span | None,
    leading: Sequence[Span],
) -> np.ndarray:
    last = (slice(*span) if span else slice(None) for span in (rows, columns))
    whole = arrange(stored.read()).reshape(shape)
    return np.ascontiguousarray(whole[*(slice(*span) for span in leading), ..., *last])
