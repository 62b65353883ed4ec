"""An array that is spread over a CTA's registers."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np

from jaxq.gpu.mosaic.simt.cta import Cta, Slots
from jaxq.gpu.mosaic.simt.layout import Layout, Places, register_offsets, thread_offset


@dataclasses.dataclass(frozen=True)
class Tile:
    """`registers` are each thread's part, as `words` describes: a fragment, or a scalar if that is one register."""

    cta: Cta
    layout: Layout
    dtype: np.dtype
    registers: jax.Array

    @classmethod
    def of_scalar(cls, cta: Cta, scalar: jax.Array) -> Self:
        return cls(cta, Layout(()), scalar.dtype, scalar)

    @classmethod
    def of_scalars(cls, cta: Cta, layout: Layout, scalars: Sequence[jax.Array]) -> Self:
        return cls(cta, layout, scalars[0].dtype, cta.take(scalars, range(len(scalars))))

    @classmethod
    def iota(cls, cta: Cta, layout: Layout) -> Self:
        """Each value's flat index."""
        return cls.of_scalars(cta, layout, own_indices(cta, layout.places))

    @property
    def scalars(self) -> list[jax.Array]:
        """Each thread's registers."""
        fragment = self.moved(self.layout).registers
        return [self.cta.register(fragment, index) for index in range(self.cta.count(fragment))]

    @property
    def scalar(self) -> jax.Array:
        (only,) = self.scalars
        return only

    def taken(self, numbers: np.ndarray, layout: Layout) -> Self:
        registers = self.cta.take([self.registers], numbers.ravel().tolist())
        return dataclasses.replace(self, layout=layout, registers=registers)

    def broadcast(self, shape: Sequence[int], axes: Sequence[int]) -> Self:
        """Its own axes become these."""
        own, layout = dict(zip(axes, self.layout.axes, strict=True)), Layout.of(itertools.repeat(None), shape)
        return dataclasses.replace(
            self, layout=Layout(tuple(own.get(axis) or places for axis, places in enumerate(layout.axes)))
        )

    def moved(self, layout: Layout) -> Self:
        """The same values, as a fragment in another layout."""
        pairs = list(zip(self.layout.places, layout.places, strict=True))
        if all(old in (None, new) for old, new in pairs):
            return self.taken(np.broadcast_to(self.layout.register_numbers, layout.register_numbers.shape), layout)
        written, read = zip(*((old, new) for old, new in pairs if old is not None), strict=True)
        fragment = self.moved(self.layout).registers
        registers = self.cta.exchange(fragment, 2 ** len(written), self.slots(written), self.slots(read))
        exchanged = layout.with_places(None if old is None else new for old, new in pairs)
        return dataclasses.replace(self, layout=exchanged, registers=registers).moved(layout)

    def slots(self, places: Places) -> Slots:
        """Where these bits of an index put each register in shared memory."""
        return thread_offset(places, self.cta.thread), register_offsets(places)


def own_indices(cta: Cta, places: Places) -> list[jax.Array]:
    """That of each of this thread's registers."""
    first = thread_offset(places, cta.thread)
    return [first + offset for offset in register_offsets(places)]
