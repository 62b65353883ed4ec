"""What the suites share: a measurement, the ceilings, and inputs."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import torch

import jaxq
import torch_bridge
from benchmarks.clock import Contestant, race
from jaxq.formats.typing import PyTree
from torch_bridge import QTensor

ROUNDS = 15
_PAST_THE_L2 = 200 * 2**20
_MOST_COPIES = 64


@dataclasses.dataclass(frozen=True)
class Row:
    """One piece of work, with median times in microseconds. `ceiling_us` is its time at the ceiling, if any."""

    group: str
    work: str
    ours_us: float
    peer: str
    peer_us: float
    ceiling_us: float = 0.0

    @property
    def speedup(self) -> float:
        return self.peer_us / self.ours_us

    @property
    def share(self) -> float:
        return self.ceiling_us / self.ours_us


@dataclasses.dataclass(frozen=True)
class Count:
    """A figure that is not a time."""

    group: str
    work: str
    value: float


@dataclasses.dataclass(frozen=True)
class Curve(Count):
    """A figure, and the way there."""

    points: list[float]


@dataclasses.dataclass(frozen=True)
class Ceilings:
    bytes_per_us: float
    fp8_flops_per_us: float


@functools.cache
def ceilings() -> Ceilings:
    source, target, size = randn(2**29), randn(2**29), 8192
    x, w = fp8_operands(size, size, size)
    times = race({"copy": lambda: target.copy_(source), "product": lambda: scaled_mm(x, w, True)}, ROUNDS)
    return Ceilings(2 * source.nbytes / times["copy"], 2 * size**3 / times["product"])


class Copies:
    """Hands the next copy of some inputs to whichever contestant runs, so that none finds them in the L2."""

    def __init__(self, *tensors: PyTree) -> None:
        size = sum(tensor.nbytes for tensor in jax.tree.leaves(tensors))
        self.copies = [
            jax.tree.map(torch.clone, tensors) for _ in range(min(max(2, -(-_PAST_THE_L2 // size)), _MOST_COPIES))
        ]
        self._jax = [[_in_jax(tensor) for tensor in each] for each in self.copies]
        self._turn = itertools.cycle(range(len(self.copies)))

    def in_torch(self, function: Callable[..., PyTree]) -> Contestant:
        return self._contestant(function, self.copies)

    def in_jax(self, function: Callable[..., PyTree]) -> Contestant:
        return self._contestant(function, self._jax)

    def _contestant(self, function: Callable[..., PyTree], inputs: Sequence[Sequence[PyTree]]) -> Contestant:
        return lambda: function(*inputs[next(self._turn)])


def _in_jax(tree: PyTree) -> PyTree:
    return jax.tree.map(torch_bridge.to_jax, tree, is_leaf=lambda node: isinstance(node, QTensor))


def require(condition: bool | jax.Array | torch.Tensor, work: str) -> None:
    if not condition:
        raise RuntimeError(f"{work} gave a wrong result, so it was not timed")


def require_product(got: jax.Array, want: torch.Tensor, tolerance: float, work: str) -> None:
    """Within `tolerance` of the largest result, beyond bf16's rounding."""
    beyond_rounding = (torch_bridge.to_torch(got) - want).abs() - want.abs() * 2**-8
    require(beyond_rounding.max() <= tolerance * want.abs().max(), work)


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def scaled_mm(x: QTensor, w: QTensor, fast_accum: bool = False) -> torch.Tensor:
    return torch._scaled_mm(x.codes, w.codes.T, x.scales, w.scales, out_dtype=torch.bfloat16, use_fast_accum=fast_accum)


def fp8_operands(m: int, n: int, k: int) -> list[QTensor]:
    def quantized(t: torch.Tensor) -> QTensor:
        scale = t.abs().max().float().reshape(1, 1) / 448
        return QTensor((t / scale).to(torch.float8_e4m3fn), scale, None, jaxq.get_format("fp8"))

    return [quantized(randn(m, k)), quantized(randn(n, k))]
