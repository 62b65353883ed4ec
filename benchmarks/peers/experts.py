"""gpt-oss-20b's MXFP4 expert layer, against whichever peer is the fastest at each number of tokens."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import torch
from torch import Tensor
from torch.nn.functional import pad

import jaxq
import torch_bridge
from benchmarks.measurement import Row, randn
from benchmarks.peers.race import EXPERTS, OURS, Call, race_calls
from torch_bridge import QTensor

TOP_K, CALLS = 4, 4
_EXPERTS, _WIDTH, _TOKENS = 32, 2880, (1, 32, 256, 4096)
_TOLERANCE = 0.015  # Each side rounds to bf16 several times on the way.


class Tokens(NamedTuple):
    """Rows, with their routing both before and after the top-k."""

    x: Tensor
    logits: Tensor
    ids: Tensor
    weights: Tensor


class Projection(NamedTuple):
    """As gpt-oss stores it: codes [E, N, K / 2] and scales [E, N, K / 32] as bytes, and a bias [E, N]."""

    codes: Tensor
    scales: Tensor
    bias: Tensor

    def padded(self, n: int, k: int) -> "Projection":
        rows = n - self.bias.shape[1]
        codes = pad(self.codes, (0, k // 2 - self.codes.shape[2], 0, rows))
        scales = pad(self.scales, (0, k // 32 - self.scales.shape[2], 0, rows))
        return Projection(codes, scales, pad(self.bias, (0, rows)))


# From gate and up, whose rows alternate, and down: the calls of a graph for each of the peer's settings.
Peer = Callable[[Projection, Projection, Tokens], dict[str, list[Call]]]


def measure(peers: Sequence[Peer]) -> Iterator[Row]:
    for count in _TOKENS:
        yield _layer(peers, count)
        torch.cuda.empty_cache()


def _layer(peers: Sequence[Peer], count: int) -> Row:
    weights = [torch_bridge.quantize(randn(_EXPERTS, _WIDTH, _WIDTH) * _WIDTH**-0.5, "mxfp4") for _ in range(3)]
    biases = randn(_EXPERTS, _WIDTH) / 8, randn(_EXPERTS, _WIDTH) / 8, randn(_EXPERTS, _WIDTH) / 8
    x = randn(count, _WIDTH)
    logits = torch.randn(count, _EXPERTS, device=x.device)
    best, ids = logits.topk(TOP_K)
    tokens = Tokens(x, logits, ids.int(), best.softmax(1))

    def on_a_copy() -> Call:
        layer = torch_bridge.Experts(*jax.tree.map(Tensor.clone, weights), variant="gpt_oss", biases=biases)
        return functools.partial(layer.requires_grad_(False), x, tokens.ids, tokens.weights)

    gate, up, down = (
        Projection(w.codes.view(torch.uint8), w.scales.view(torch.uint8), bias)
        for w, bias in zip(weights, biases, strict=True)
    )
    gate_up = Projection(*(torch.stack(pair, 2).flatten(1, 2) for pair in zip(gate, up, strict=True)))
    sides = {OURS: [on_a_copy() for _ in range(CALLS)]}
    for peer in peers:
        sides |= peer(gate_up, down, tokens)
    times = race_calls(f"{count} tokens", sides, _in_f32(weights, biases, tokens), _TOLERANCE)
    ours, fastest = times.pop(OURS), min(times, key=times.__getitem__)
    return Row(EXPERTS, f"{count} token{'s' * (count > 1)}", ours, fastest, times[fastest])


def _in_f32(weights: Sequence[QTensor], biases: Sequence[Tensor], tokens: Tokens) -> Tensor:
    variant, y = jaxq.get_variant("gpt_oss"), torch.zeros_like(tokens.x, dtype=torch.float32)
    limit = variant.limit or torch.inf

    def product(x: Tensor, which: int, expert: int) -> Tensor:
        w = torch_bridge.dequantize(jax.tree.map(operator.itemgetter(expert), weights[which]), torch.float32)
        return x.float() @ w.T + biases[which][expert]

    for expert in tokens.ids.unique().tolist():
        rows, slots = torch.where(tokens.ids == expert)
        gate = product(tokens.x[rows], 0, expert).clamp(max=limit)
        up = product(tokens.x[rows], 1, expert).clamp(-limit, limit)
        hidden = gate * torch.sigmoid(variant.slope * gate) * (up + variant.offset)
        y[rows] += product(hidden, 2, expert) * tokens.weights[rows, slots, None]
    return y
