"""Bounds the number of compiles when the number of rows keeps changing.

Where an op's result for a row does not change when rows of zeros are added, one executable serves a whole bucket of
row counts. All axes before a row's own count as rows: they are the "leading" axes here.
"""

import itertools
import math
from collections.abc import Sequence

Shape = tuple[int, ...]

EXACT_SIZES = 4  # Padding costs a copy, so the first few row counts are compiled as they are.
_FINER_ABOVE = 512


def bucket(rows: int) -> int:
    """The next power of two or, where wasted rows begin to cost, the step halfway to it."""
    power = 1 << (rows - 1).bit_length()
    return 3 * power // 4 if _FINER_ABOVE < rows <= 3 * power // 4 else power


def rows_to_compile(rows: int, exact: set[int]) -> int:
    """`exact` holds the row counts that have an executable of their own, and may gain this one."""
    if rows != bucket(rows) and len(exact) < EXACT_SIZES:
        exact.add(rows)
    return rows if rows in exact else bucket(rows)


def shared_leading(shapes: Sequence[Shape], has_rows: Sequence[bool], row_rank: int) -> Shape:
    """The leading axes that all inputs with rows have, but for per-tensor scales; () if there are none."""
    leading = shapes[0][:-row_rank] if any(has_rows) else ()
    agree = all(
        shape[: len(leading)] == leading or math.prod(shape) == 1 for shape in itertools.compress(shapes, has_rows)
    )
    return leading if agree else ()


def with_leading(shapes: Sequence[Shape], has_rows: Sequence[bool] | None, old: Shape, new: Shape) -> list[Shape]:
    """The shapes with their leading axes replaced, where they have them. `has_rows` of None is True for all."""
    flags = [True] * len(shapes) if has_rows is None else has_rows
    return [
        (*new, *shape[len(old) :]) if flag and shape[: len(old)] == old else shape
        for shape, flag in zip(shapes, flags, strict=True)
    ]
