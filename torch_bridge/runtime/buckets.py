"""Bounds the number of compiles when the number of rows keeps changing.

Where an op's result for a row does not change when rows of zeros are added, one executable serves a whole bucket of
row counts. All axes before a row's own count as rows: they are the "leading" axes here.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

Shape = tuple[int, ...]

EXACT_SIZES = 4  # Padding costs a copy, so the first few row counts are compiled as they are.
_FINER_ABOVE = 512


class ExactRows:
    """The row counts that have executables of their own. One that is admitted or refused stays so."""

    def __init__(self) -> None:
        self._admitted: set[int] = set()
        self._is_closed = False

    def admits(self, rows: int) -> bool:
        if not self._is_closed and len(self._admitted) < EXACT_SIZES:
            self._admitted.add(rows)
        return rows in self._admitted

    def close(self) -> None:
        self._is_closed = True

    def rows_to_compile(self, rows: int) -> int:
        return rows if rows == bucket(rows) or self.admits(rows) else bucket(rows)


def bucket(rows: int) -> int:
    """The next power of two or, where wasted rows begin to cost, the step halfway to it."""
    power = 1 << (rows - 1).bit_length()
    return 3 * power // 4 if _FINER_ABOVE < rows <= 3 * power // 4 else power


def sizes(most_rows: int) -> Iterator[int]:
    """The buckets of all row counts up to that one."""
    size = 0
    while size < most_rows:
        yield (size := bucket(size + 1))


def shared_leading(shapes: Sequence[Shape], has_rows: Sequence[bool], row_rank: int) -> Shape:
    """The leading axes that all inputs with rows have, but for per-tensor scales; () if there are none."""
    leading = shapes[0][:-row_rank] if any(has_rows) else ()
    agree = all(
        shape[: len(leading)] == leading or math.prod(shape) == 1 for shape in itertools.compress(shapes, has_rows)
    )
    return leading if agree else ()


def flat(leading: Shape, rows: int) -> Shape:
    """The axes keep their number, since a per-tensor scale has it too."""
    return *(1,) * (len(leading) - 1), rows


def with_leading(shapes: Sequence[Shape], has_rows: Sequence[bool], old: Shape, new: Shape) -> list[Shape]:
    """The shapes with their leading axes replaced, where they have them."""
    return [
        (*new, *shape[len(old) :]) if flag and shape[: len(old)] == old else shape
        for shape, flag in zip(shapes, has_rows, strict=True)
    ]
