"""What the suites share: a measurement, and inputs that do not stay in the L2."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

import torch_bridge
from benchmarks.clock import Contestant

ROUNDS = 15
_PAST_THE_L2 = 200 * 2**20
_MOST_COPIES = 64


@dataclasses.dataclass(frozen=True)
class Row:
    """One piece of work, with median times in microseconds. `ceiling_us` is its time at the measured ceiling."""

    group: str
    work: str
    ours_us: float
    peer: str
    peer_us: float
    ceiling_us: float

    @property
    def speedup(self) -> float:
        return self.peer_us / self.ours_us

    @property
    def share(self) -> float:
        return self.ceiling_us / self.ours_us


@dataclasses.dataclass(frozen=True)
class Ceilings:
    bytes_per_us: float
    fp8_flops_per_us: float


def copies(*tensors: Any) -> list[tuple[Any, ...]]:
    """Enough copies of some inputs that each has left the L2 before its next turn."""
    size = sum(tensor.nbytes for tensor in jax.tree.leaves(tensors))
    return [jax.tree.map(torch.clone, tensors) for _ in range(min(max(2, -(-_PAST_THE_L2 // size)), _MOST_COPIES))]


class Rotation:
    """Hands the next copy to whichever contestant runs, so that none finds what another has just read."""

    def __init__(self, *tensors: Any) -> None:
        self._torch = copies(*tensors)
        self._jax = [[torch_bridge.to_jax(tensor) for tensor in each] for each in self._torch]
        self._turn = itertools.cycle(range(len(self._torch)))

    def in_torch(self, function: Callable[..., Any]) -> Contestant:
        return self._contestant(function, self._torch)

    def in_jax(self, function: Callable[..., Any]) -> Contestant:
        return self._contestant(function, self._jax)

    def _contestant(self, function: Callable[..., Any], inputs: Sequence[Sequence[Any]]) -> Contestant:
        return lambda: function(*inputs[next(self._turn)])


def require(condition: Any, work: str) -> None:
    if not condition:
        raise RuntimeError(f"{work} gave a wrong result, so it was not timed")


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)
