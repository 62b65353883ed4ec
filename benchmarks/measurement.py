"""What the suites share: a measurement, inputs, and checks."""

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
_MOST_CALLS_IN_A_GRAPH, _MOST_BYTES_IN_A_GRAPH = 12, 2**29


@dataclasses.dataclass(frozen=True)
class Row:
    """One piece of work, with median times in microseconds."""

    group: str
    work: str
    ours_us: float
    peer: str
    peer_us: float

    @property
    def speedup(self) -> float:
        return self.peer_us / self.ours_us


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


def beside_a_copy(group: str, work: str, ours_us: float, traffic: int) -> Row:
    """Against the time in which a large copy reads and writes `traffic` bytes in all."""
    return Row(group, work, ours_us, "a copy", traffic / _copied_bytes_per_us())


@functools.cache
def _copied_bytes_per_us() -> float:
    source, target = randn(2**29), randn(2**29)
    return 2 * source.nbytes / race({"copy": lambda: target.copy_(source)}, ROUNDS)["copy"]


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


def copies_for_a_graph(w: QTensor, m: int) -> list[QTensor]:
    """One for each of a CUDA graph's products with `m` rows, so that each finds its weight cold."""
    n, k = w.shape[-2:]
    calls = min(_MOST_CALLS_IN_A_GRAPH, _MOST_BYTES_IN_A_GRAPH // (2 * n * (k + m)))
    return [jax.tree.map(torch.clone, w) for _ in range(max(2, calls))]


def require(condition: bool | jax.Array | torch.Tensor, work: str) -> None:
    if not condition:
        raise RuntimeError(f"{work} gave a wrong result, so it was not timed")


def require_product(got: jax.Array, want: torch.Tensor, tolerance: float, work: str) -> None:
    """Within `tolerance` of the largest result, beyond bf16's rounding."""
    beyond_rounding = (torch_bridge.to_torch(got) - want).abs() - want.abs() * 2**-8
    require(beyond_rounding.max() <= tolerance * want.abs().max(), work)


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def fp8_operands(m: int, n: int, k: int) -> list[QTensor]:
    def quantized(t: torch.Tensor) -> QTensor:
        scale = t.abs().max().float().reshape(1, 1) / 448
        return QTensor((t / scale).to(torch.float8_e4m3fn), scale, None, jaxq.get_format("fp8"))

    return [quantized(randn(m, k)), quantized(randn(n, k))]
