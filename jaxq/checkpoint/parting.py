"""Parts stacks of experts into each expert's matrices, which is how dialects hold them, and joins them again."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxq.plan import Plan, Stacking, Weight, expert_matrices, stack_of


class Part(NamedTuple):
    """One expert's gate, up or down projection, or its bias, in the stack called `source`."""

    name: str
    source: str
    stacking: Stacking
    expert: int
    member: int
    members: int

    def of(self, stack: np.ndarray) -> np.ndarray:
        """A view, with outputs first."""
        rows = stack[self.expert].T if self.stacking.is_transposed else stack[self.expert]
        if self.stacking.is_interleaved:
            return rows[self.member :: self.members]
        return np.split(rows, self.members)[self.member]


def stacks_to_part(plan: Plan) -> dict[str, Stacking]:
    """Both stacks of each layer of which one is quantized."""
    stacks = {name: (step.weight.stacking, _place(name)[0]) for name, step in plan.items() if step.weight.stacking}
    layers = {experts for name, (_, experts) in stacks.items() if plan[name].format}
    return {name: stacking for name, (stacking, experts) in stacks.items() if experts in layers}


def parts_of(stack: Weight, names: Container[str]) -> Iterator[Part]:
    """With those of its bias, if that is among `names`."""
    assert stack.stacking
    yield from _parts(stack.name, stack.name, "weight", stack.stacking, range(stack.shape[0]))
    if (bias := f"{stack.name}_bias") in names:
        yield from _parts(stack.name, bias, "bias", stack.stacking, range(stack.shape[0]))


def parts_among(names: Container[str], stack: str, stacking: Stacking) -> Iterator[Part]:
    """Those of a stack that was parted, and of its bias."""
    for source, kind in ((stack, "weight"), (f"{stack}_bias", "bias")):
        parts = _parts(stack, source, kind, stacking, itertools.count())
        yield from itertools.takewhile(lambda part: part.name in names, parts)


def by_source(parts: Iterable[Part]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for part in parts:
        names.setdefault(part.source, []).append(part.name)
    return names


def joined(parts: list[Part], read: Callable[[str], np.ndarray]) -> np.ndarray:
    """The stack, from all its parts."""
    first, last = read(parts[0].name), parts[-1]
    shape = (last.members * len(first), *first.shape[1:])
    stack = np.empty((last.expert + 1, *(shape[::-1] if last.stacking.is_transposed else shape)), first.dtype)
    for part in parts:
        part.of(stack)[...] = read(part.name)
    return stack


def _parts(stack: str, source: str, kind: str, stacking: Stacking, experts: Iterable[int]) -> Iterator[Part]:
    for expert in experts:
        modules = expert_matrices(*_place(stack), expert)
        for member, module in enumerate(modules):
            yield Part(f"{module}.{kind}", source, stacking, expert, member, len(modules))


def _place(name: str) -> tuple[str, str]:
    place = stack_of(name)
    assert place
    return place
