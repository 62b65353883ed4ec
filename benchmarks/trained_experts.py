"""Both passes of an expert layer, against a compiled layer on torch's grouped bf16 product."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import jax
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

import jaxq
import torch_bridge
from benchmarks.clock import Contestant, race
from benchmarks.measurement import Row, randn, require

ROUNDS = 7
UNEVEN = "training experts, with half of the slots on two"
_ERRORS = {None: 0.02, "fp8_block": 0.09, "fp8_row": 0.09}  # Of a result's norm.


class Case(NamedTuple):
    """`groups` has the report's group for each recipe."""

    experts: int
    width: int
    hidden: int
    top_k: int
    tokens: int
    groups: dict[str | None, str]

    @property
    def work(self) -> str:
        return f"{self.experts} experts of {self.width}x{self.hidden}, top {self.top_k}, {self.tokens} tokens"


BF16, SMALL, LARGE = "training experts, bf16", "training small experts, fp8_block", "training large experts, fp8_block"
BY_ROW = "training experts, fp8_row"
CASES = (
    Case(128, 768, 2048, 8, 8192, {None: BF16, "fp8_block": SMALL, "fp8_row": BY_ROW}),
    Case(32, 2048, 7168, 8, 16384, {"fp8_block": LARGE}),
)


class Inputs(NamedTuple):
    x: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor
    weights: Tensor
    ids: Tensor
    g: Tensor

    @classmethod
    def of(cls, case: Case) -> Self:
        shapes = (case.width, case.hidden), (case.width, case.hidden), (case.hidden, case.width)
        stacks = [randn(case.experts, n, k).mul_(k**-0.5) for n, k in shapes]
        best, ids = torch.randn(case.tokens, case.experts, device="cuda").topk(case.top_k)
        x, g = (randn(case.tokens, case.hidden) for _ in range(2))
        return cls._make([x, *stacks, best.softmax(1), ids.int(), g])

    def uneven(self) -> Self:
        """Every second token has all its slots on the first two experts."""
        ids = self.ids.clone()
        ids[::2] %= 2
        return self._replace(ids=ids)


def measure() -> Iterator[Row]:
    for case in CASES:
        torch.compiler.reset()
        yield from rows_of(case, race(contestants_for(case), ROUNDS))
        torch.cuda.empty_cache()


def contestants_for(case: Case) -> dict[str, Contestant]:
    inputs = Inputs.of(case)
    peer, contestants = compiled_peer(inputs), {}
    for recipe in case.groups:
        layer = ours(recipe)
        for routing, own in (("even", inputs), ("uneven", inputs.uneven())):
            contestants[f"{recipe} {routing}"] = call = functools.partial(layer, *map(torch_bridge.to_jax, own))
            require(max(errors(call(), peer(own.ids))) < _ERRORS[recipe], f"{recipe}, {routing}, {case.work}")
    return contestants | {"peer": functools.partial(peer, inputs.ids)}


def rows_of(case: Case, times: dict[str, float]) -> Iterator[Row]:
    for recipe, group in case.groups.items():
        even, uneven = times[f"{recipe} even"], times[f"{recipe} uneven"]
        yield Row(group, case.work, even, "compiled _grouped_mm", times["peer"])
        yield Row(UNEVEN, f"{case.work}, {recipe or 'bf16'}", uneven, "even routing", even)


def errors(ours: Sequence[jax.Array], peers: Sequence[Tensor]) -> list[float]:
    y, dx, d_gate_up, d_down, d_weights = peers
    pairs = zip(map(torch_bridge.to_torch, ours), (y, dx, *d_gate_up.chunk(2, 1), d_down, d_weights), strict=True)
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    return [float((norm(got - want) / norm(want)).nan_to_num(1)) for got, want in pairs]


def ours(recipe: str | None) -> Callable[..., tuple[jax.Array, ...]]:
    @jax.jit
    def both_passes(*inputs: jax.Array) -> tuple[jax.Array, ...]:
        *trained, ids, g = inputs
        y, pull_back = jax.vjp(
            lambda x, gate, up, down, weights: jaxq.training.moe(x, gate, up, down, ids, weights, recipe=recipe),
            *trained,
        )
        return y, *pull_back(g)

    return both_passes


def compiled_peer(inputs: Inputs) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """It holds gate and up in one array, as transformers does."""
    tensors = inputs.x, torch.cat([inputs.gate, inputs.up], 1), inputs.down, inputs.weights
    trained, layer = [each.detach().requires_grad_() for each in tensors], torch.compile(_in_torch, dynamic=False)

    def both_passes(ids: Tensor) -> tuple[Tensor, ...]:
        y = layer(*trained, ids)  # type: ignore[call-arg]
        return y.detach(), *torch.autograd.grad(y, trained, inputs.g)

    return both_passes


class _Permutation(torch.autograd.Function):
    """Its gradient is a gather too, where indexing's would take atomic adds."""

    @staticmethod
    def forward(ctx: FunctionCtx, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows[order]

    @staticmethod
    def backward(ctx: FunctionCtx, g: Tensor) -> tuple[Tensor, None, None]:
        return g[ctx.saved_tensors[0]], None, None  # type: ignore[attr-defined]


def _in_torch(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    sorted_ids, order = ids.flatten().sort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    ends = torch.searchsorted(sorted_ids, torch.arange(len(down), device=x.device, dtype=ids.dtype), right=True).int()
    rows = _Permutation.apply(x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1), order, inverse)
    gate, up = torch._grouped_mm(rows, gate_up.mT, ends).chunk(2, 1)
    parts = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
    slots = _Permutation.apply(parts, inverse, order).unflatten(0, ids.shape)
    return (slots * weights[..., None]).sum(1).to(x.dtype)
