"""Learns how a function uses each weight, and tells the plan."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxq.formats.typing import PyTree
from jaxq.plan import Formats, Plan, Step, Weight, make_plan
from jaxq.transform.layout import Layout, Run, Runs, as_stored, missing_from, size_of
from jaxq.transform.params import is_packed
from jaxq.transform.products import Contraction
from jaxq.transform.tracing import Traced
from jaxq.transform.views import View


class Matrices(NamedTuple):
    """A weight's runs, as its first product sees them."""

    stack: Runs
    outputs: Runs
    inputs: Runs

    @classmethod
    def of(cls, contraction: Contraction, shards: Runs, size: int) -> Self:
        outputs, inputs = (_whole(runs, shards) for runs in (contraction.outputs, contraction.inputs))
        return cls(missing_from(outputs + inputs, size), outputs, inputs)

    @property
    def axes(self) -> list[Runs]:
        return [*self] if self.stack else [self.outputs, self.inputs]

    def layout_of(self, shape: tuple[int, ...]) -> Layout | None:
        """Of the weight, once it is stored as these matrices."""
        runs = sum(self, ())
        moved = Layout.of([run.size for run in runs]).transposed(runs.index(run) for run in as_stored(runs))
        return moved.reshaped(shape)


class Survey:
    """Runs the function on shapes alone.

    Attributes:
        matrices: Of each weight that reaches a product.
        experts: Those of them that reach a ragged one.
        readers: What else each weight reaches.
    """

    def __init__(self, traced: Traced) -> None:
        self._traced = traced
        self.matrices: dict[str, Matrices] = {}
        self.experts: set[str] = set()
        self.readers: dict[str, list[str]] = {}

        def follow(weights: dict[str, PyTree]) -> None:
            traced.run(self, weights, followed=set(weights))

        jax.eval_shape(follow, traced.weights)

    def multiply(self, x: jax.Array, w: View, contraction: Contraction, dtype: np.dtype) -> None:
        size = math.prod(np.shape(self._traced.weights[w.name]))
        self.matrices.setdefault(w.name, Matrices.of(contraction, w.layout.shards, size))
        if contraction.sizes is not None:
            self.experts.add(w.name)

    def reached(self, w: View, what: str) -> None:
        self.readers.setdefault(w.name, []).append(what)

    def plan(self, format: Formats, skip: Iterable[str] | None) -> Plan:
        return Plan(map(_if_whole_bytes, make_plan(self._weights(), format, skip=skip).values()))

    def _weights(self) -> Iterator[Weight]:
        for name, leaf in self._traced.leaves.items():
            if name not in self._traced.weights:
                yield Weight(name, (), 0, aliases=(name,))
                continue
            weight = Weight(name, leaf.shape, leaf.dtype.itemsize, is_product=True, aliases=(name,))
            matrices, readers = self.matrices.get(name), self.readers.get(name, [])
            if is_packed(leaf):
                yield dataclasses.replace(weight, itemsize=1, obstacle="it is packed already")
            elif matrices is None:
                obstacle = f"it only reaches {readers[0]}" if readers else "it is not used"
                yield dataclasses.replace(weight, obstacle=obstacle)
            elif matrices.layout_of(leaf.shape) is None:
                yield dataclasses.replace(weight, obstacle="a reshape mixes its axes")
            else:
                role = "an embedding" if "gather" in readers else None
                yield dataclasses.replace(weight, shape=tuple(map(size_of, matrices.axes)), role=role)


def _whole(runs: Runs, shards: Runs) -> Runs:
    """With the parts that other devices have."""
    counts = {shard.stride: shard.size for shard in shards}
    return tuple(Run(run.size * counts.get(run.end, 1), run.stride) for run in runs)


def _if_whole_bytes(step: Step) -> Step:
    if step.format is None or not step.format.cannot_pack(step.weight.shape[-1]):
        return step
    bits = step.format.codes.bits
    return Step(step.weight, None, f"{bits}-bit rows need {'an even length' if bits == 4 else 'a multiple of 4'}")
