"""Whole expert layers, against the same layer on torch's grouped bf16 product; and the Markov head."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import torch
from torch import Tensor

import jaxq
import torch_bridge
from benchmarks.clock import capture, race, race_graphs
from benchmarks.measurement import ROUNDS, Copies, Row, beside_a_copy, randn, require

FEW, MANY, FP8 = "MXFP4 experts, 1 to 32 tokens", "MXFP4 experts, 8192 tokens", "block FP8 experts, 8192 tokens"
MARKOV, MARKOV_COPY = "markov_logits", "markov_logits, beside a copy"
_TOKENS = (1, 8, 32, 8192)


@dataclasses.dataclass(frozen=True)
class Model:
    variant: str
    experts: int
    top_k: int
    hidden: int
    width: int
    has_biases: bool


_MODELS = (Model("deepseek_v41", 128, 3, 5120, 2304, False), Model("gpt_oss", 32, 4, 2880, 2880, True))


def measure() -> Iterator[Row]:
    yield from _markov()
    for model in _MODELS:
        torch.compiler.reset()
        yield from _layers(model)
        torch.cuda.empty_cache()


def _layers(model: Model) -> Iterator[Row]:
    variant, count = jaxq.get_variant(model.variant), model.experts
    shapes = (model.width, model.hidden), (model.width, model.hidden), (model.hidden, model.width)
    # Weights that MXFP4 holds exactly, so that both sides compute the same.
    weights = [
        torch.stack([torch_bridge.fake_quantize(randn(n, k) * k**-0.5, "mxfp4") for _ in range(count)])
        for n, k in shapes
    ]
    biases = None
    if model.has_biases:
        gate_bias, up_bias, down_bias = (randn(count, n) / 8 for n, _ in shapes)
        biases = gate_bias, up_bias, down_bias
    ours = {
        format: torch_bridge.Experts(
            *(torch_bridge.quantize(w, format) for w in weights), variant=variant, biases=biases, act_format=act_format
        ).requires_grad_(False)
        for format, act_format in (("mxfp4", None), ("fp8_128x128", "fp8_1x128"))
    }
    dense = torch.cat(weights[:2], 1), weights[2], biases and torch.cat(biases[:2], 1), biases and biases[2]
    del weights
    peer = torch.compile(_on_grouped_mm, fullgraph=True, dynamic=False)
    for tokens in _TOKENS:
        scores, ids = torch.rand(tokens, count, device="cuda").topk(model.top_k)
        inputs, work = (randn(tokens, model.hidden), ids, scores), f"{model.variant}, {tokens} tokens"
        peer_graph, want = capture(functools.partial(peer, variant, *dense, *inputs))
        groups = {"mxfp4": FEW} if tokens <= 32 else {"mxfp4": MANY, "fp8_128x128": FP8}
        graphs = {format: capture(functools.partial(ours[format], *inputs)) for format in groups}
        for _, got in graphs.values():  # FP8 activations cost about 5%.
            require((got - want).float().norm() <= 0.1 * want.float().norm(), work)
        times = race_graphs({"peer": peer_graph} | {format: graph for format, (graph, _) in graphs.items()}, ROUNDS)
        yield from (
            Row(group, work, times[format], "compiled _grouped_mm", times["peer"]) for format, group in groups.items()
        )


def _on_grouped_mm(
    variant: jaxq.ExpertVariant,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
) -> Tensor:
    experts, order = ids.flatten().sort()
    ends = (experts[:, None] <= torch.arange(len(down), device=x.device)).sum(0, dtype=torch.int32)

    def product(rows: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        y = torch._grouped_mm(rows, w.mT, ends).float()
        return y if bias is None else y + bias[experts]

    gate, up = product(x[order // ids.shape[1]], gate_up, gate_up_bias).chunk(2, 1)
    limit = variant.limit or torch.inf
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    parts = product((gate * torch.sigmoid(variant.slope * gate) * (up + variant.offset)).bfloat16(), down, down_bias)
    positions = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (parts[positions.view_as(ids)] * weights[..., None]).sum(1).bfloat16()


def _markov(vocabulary: int = 129280, rank: int = 256) -> Iterator[Row]:
    def peer(base: Tensor, prev: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
        return base + torch.mm(w1[prev], w2.T, out_dtype=torch.float32)

    for rows in (1, 5, 16):
        prev = torch.randint(vocabulary, (rows,), device="cuda", dtype=torch.int32)
        tensors = randn(rows, vocabulary).float(), prev, randn(vocabulary, rank), randn(vocabulary, rank)
        inputs, want = Copies(*tensors), peer(*tensors)
        ours = inputs.in_jax(jax.jit(jaxq.markov_logits))
        require((torch_bridge.to_torch(ours()) - want).abs().max() <= 1e-5 * want.abs().max(), MARKOV)
        times = race({"ours": ours, "peer": inputs.in_torch(peer)}, ROUNDS)
        yield Row(MARKOV, f"{rows} rows", times["ours"], "torch", times["peer"])
        yield beside_a_copy(MARKOV_COPY, f"{rows} rows", times["ours"], 2 * want.nbytes + tensors[3].nbytes)
