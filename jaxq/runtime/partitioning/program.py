"""An op's body as a function of a list of arrays, with a label for each of their axes: what XLA can be told of."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.sharding import AbstractMesh

from jaxq.formats.qarray import QArray
from jaxq.formats.typing import AnyArray
from jaxq.runtime.partitioning.axes import Axes, Label
from jaxq.runtime.partitioning.labels import Labelled


class Port(NamedTuple):
    """An operand or a result, as a whole."""

    shape: tuple[int, ...]
    dtype: np.dtype
    labels: tuple[Label, ...]

    @classmethod
    def of(cls, array: AnyArray, labels: Sequence[Label]) -> Self:
        return cls(array.shape, array.dtype, tuple(labels))

    def stacked(self, size: int, label: Label) -> Self:
        return self._replace(shape=(size, *self.shape), labels=(label, *self.labels))


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`body(axes, *operands)` gives a list of results.

    Attributes:
        rows: The lengths of the axes that `*` stands for.
        batches: The labels of the axes that `vmap` has added.
    """

    mesh: AbstractMesh
    op: str
    body: Callable[..., list[jax.Array]]
    operands: Sequence[Port]
    results: Sequence[Port]
    rows: tuple[int, ...]
    batches: tuple[Label, ...] = ()

    @property
    def ports(self) -> tuple[Port, ...]:
        return *self.operands, *self.results

    @property
    def leading_row_axis(self) -> int:
        """The only one that can be split so that flattened rows are too."""
        return next((axis for axis, length in enumerate(self.rows) if length > 1), 0)

    def vmapped(self, size: int, is_batched: Sequence[bool]) -> Self:
        label, in_axes = f"batch {len(self.batches)}", tuple(0 if each else None for each in is_batched)

        def body(axes: Axes, *operands: jax.Array) -> list[jax.Array]:
            return jax.vmap(lambda *each: self.body(axes, *each), in_axes)(*operands)

        return dataclasses.replace(
            self,
            body=body,
            operands=[
                port.stacked(size, label) if each else port
                for port, each in zip(self.operands, is_batched, strict=True)
            ],
            results=[port.stacked(size, label) for port in self.results],
            batches=(*self.batches, label),
        )


def ports_of(arrays: Sequence[Labelled], axes: Axes) -> Iterator[Port]:
    """One for each leaf. A scale that is the same all along an axis is on every device."""
    for _, array, own in arrays:
        labels = axes.expand(own)
        if not isinstance(array, QArray):
            yield Port.of(array, labels)
            continue
        for part in jax.tree.leaves(array):
            lengths = zip(labels, part.shape, array.codes.shape, strict=False)
            yield Port.of(part, [label if length == whole or length > 1 else "_" for label, length, whole in lengths])
