"""Where the values of a tile lie. Its sides are powers of two, so each bit of an index can be given a place.

A bit's place is a bit of the thread's number, or the thread's registers, or None if the values do not depend on it.
Four rows of 1024 on 128 threads, with 8 neighbours to a thread:

    row       column
    R  R      6  5  4  3  2  1  0  R  R  R      R: registers, counted in this order; 0 to 4: lanes; 5 and 6: warps

Reshapes then move nothing, and a reduction folds registers, shuffles lanes or, for warps, goes through shared memory.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

Place = int | Literal["register"] | None
Places = tuple[Place, ...]  # From the highest bit to the lowest.

REGISTER: Place = "register"
LANE_BITS = 5


def bits(length: int) -> int:
    assert length.bit_count() == 1, f"a tile's side of {length} is no power of two"
    return length.bit_length() - 1


@dataclasses.dataclass(frozen=True)
class Layout:
    """The places of each axis."""

    axes: tuple[Places, ...]

    @classmethod
    def of(cls, places: Iterable[Place], shape: Sequence[int]) -> Self:
        remaining = iter(places)
        return cls(tuple(tuple(itertools.islice(remaining, bits(length))) for length in shape))

    @classmethod
    def strided(cls, shape: Sequence[int], threads: int, run: int = 1) -> Self:
        """Each thread has `run` neighbours along the last axis, and the next thread the next ones."""
        count, in_run = sum(map(bits, shape)), bits(min(run, shape[-1]))
        lowest_first: list[Place] = [*[REGISTER] * in_run, *range(bits(threads)), *[REGISTER] * count]
        return cls.of(reversed(lowest_first[:count]), shape)

    @classmethod
    def in_registers(cls, shape: Sequence[int]) -> Self:
        """Every thread has it all."""
        return cls.of(itertools.repeat(REGISTER), shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(2 ** len(axis) for axis in self.axes)

    @property
    def places(self) -> Places:
        return sum(self.axes, ())

    @property
    def register_numbers(self) -> np.ndarray:
        """With an axis for each bit, which has length one unless that lies in registers."""
        shape = [2 if place == REGISTER else 1 for place in self.places]
        return np.arange(2 ** self.places.count(REGISTER)).reshape(shape)

    def with_places(self, places: Iterable[Place]) -> Self:
        return self.of(places, self.shape)

    def transposed(self, order: Sequence[int] = (1, 0)) -> Self:
        return type(self)(tuple(self.axes[axis] for axis in order))


def merged(layouts: Sequence[Layout]) -> Layout:
    """For an operation on several tiles of one shape. Where they disagree, the first has its way."""
    places: list[Place] = [None] * len(layouts[0].places)
    for layout in layouts:
        for bit, place in enumerate(layout.places):
            if places[bit] is None:
                places[bit] = REGISTER if isinstance(place, int) and place in places else place
    return layouts[0].with_places(places)


def register_offsets(places: Places) -> list[int]:
    """The index that each of a thread's registers has, beyond its first one's."""
    steps = [(0, 1 << bit) for bit, place in enumerate(reversed(places)) if place == REGISTER]
    return list(map(sum, itertools.product(*reversed(steps))))


def thread_offset(places: Places, thread: jax.Array) -> jax.Array:
    """The index of a thread's first register."""
    masks: dict[int, int] = collections.defaultdict(int)  # Bits that move alike share their instructions.
    for bit, place in enumerate(reversed(places)):
        if isinstance(place, int):
            masks[bit - place] |= 1 << place
    parts = ((thread & mask) << shift if shift >= 0 else (thread & mask) >> -shift for shift, mask in masks.items())
    return sum(parts, jnp.int32(0))
