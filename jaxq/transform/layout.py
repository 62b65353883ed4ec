"""Where a stored array's values are, after reshapes and transposes that have not been carried out."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import jax


class Run(NamedTuple):
    """A factor of an axis. Its stride is that in the array as it was stored, and so also names it."""

    size: int
    stride: int

    @property
    def end(self) -> int:
        return self.size * self.stride


Runs = tuple[Run, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """An [8, 6] array that is transposed and then flattened has one axis, of the runs (6, 1) and (8, 6).

    Attributes:
        axes: The runs of each, the outermost first.
        shards: The runs that `shard_map` has dealt out to devices.
    """

    axes: tuple[Runs, ...]
    shards: Runs = ()

    @classmethod
    def of(cls, shape: Sequence[int]) -> Self:
        runs = (Run(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape))
        return cls(tuple((run,) if run.size > 1 else () for run in runs))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.axes))

    @property
    def runs(self) -> Runs:
        return self.runs_of(range(len(self.axes)))

    def runs_of(self, axes: Iterable[int]) -> Runs:
        return tuple(run for axis in axes for run in self.axes[axis])

    def transposed(self, axes: Iterable[int]) -> Self:
        return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in axes))

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """None if an axis would begin in the middle of a run."""
        candidates = (_dealt(runs, shape) for runs in (self.runs, _merged(self.runs)))
        return next((dataclasses.replace(self, axes=axes) for axes in candidates if axes is not None), None)

    def parted(self, axis: int, count: int) -> tuple[Runs, Self] | None:
        """The runs that number so many equal parts of an axis, and the layout of one part."""
        if (halves := _dealt(self.axes[axis], (count, self.shape[axis] // count))) is None:
            return None
        return halves[0], self.with_axis(axis, halves[1])

    def with_axis(self, axis: int, runs: Runs) -> Self:
        return dataclasses.replace(self, axes=(*self.axes[:axis], runs, *self.axes[axis + 1 :]))

    def arranged(self, stored: jax.Array) -> jax.Array:
        return regrouped(stored, as_stored(self.runs), self.axes)

    def stored(self, values: jax.Array) -> jax.Array:
        """The inverse of `arranged`."""
        return regrouped(values, self.runs, [(run,) for run in as_stored(self.runs)])


def size_of(runs: Iterable[Run]) -> int:
    return math.prod(run.size for run in runs)


def as_stored(runs: Iterable[Run]) -> Runs:
    return tuple(sorted(runs, key=lambda run: -run.stride))


def regrouped(values: jax.Array, runs: Sequence[Run], axes: Sequence[Sequence[Run]]) -> jax.Array:
    """Values that are in the order of `runs`, with these axes."""
    order = [runs.index(run) for axis in axes for run in axis]
    if order != sorted(order):
        values = values.reshape([run.size for run in runs]).transpose(order)
    return values.reshape([size_of(axis) for axis in axes])


def missing_from(runs: Iterable[Run], size: int) -> Runs:
    """The other runs of an array of that size."""
    bounds = itertools.pairwise((Run(1, size), *as_stored(runs), Run(1, 1)))
    return tuple(Run(outer.stride // inner.end, inner.end) for outer, inner in bounds if outer.stride > inner.end)


def _dealt(runs: Runs, shape: Sequence[int]) -> tuple[Runs, ...] | None:
    left, axes = list(runs), []
    for length in shape:
        axis = []
        while length > 1:
            run = left.pop(0)
            if run.size > length and run.size % length == 0:
                left.insert(0, Run(run.size // length, run.stride))
                run = Run(length, left[0].end)
            if length % run.size:
                return None
            axis.append(run)
            length //= run.size
        axes.append(tuple(axis))
    return tuple(axes)


def _merged(runs: Runs) -> Runs:
    merged: list[Run] = []
    for run in runs:
        size = merged.pop().size if merged and merged[-1].stride == run.end else 1
        merged.append(Run(size * run.size, run.stride))
    return tuple(merged)
