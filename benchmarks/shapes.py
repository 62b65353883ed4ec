"""Packed products as a model meets them: in a CUDA graph, on cold weights, and at shapes that nobody tuned."""

import dataclasses
import functools
import itertools
import os
import random
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import jaxq
import torch_bridge
from benchmarks.clock import capture, race_graphs
from benchmarks.measurement import ROUNDS, Row, copies_for_a_graph, randn, require

ONE_OR_16, SOME = "in a graph, FP4 weights, 1 and 16 rows", "in a graph, FP4 weights, 32 and 64 rows"
LARGE, SMALL = "drawn shapes, 8M weights or more", "smaller weights, drawn and with FP8 activations"
MXFP4_BY_FP8, NVFP4_BY_FP8 = "MXFP4 weights, FP8 activations", "NVFP4 weights, FP8 activations"
INT4, FP6 = "INT4 weights", "FP6 weights"
GRADIENT, LAYER = "gradient in x", "a Llama-3-8B layer's products"

_WIDTHS = {  # Hidden, of the feed-forward layer, and of the keys.
    "SmolLM2-135M": (576, 1536, 192),
    "Llama-3.2-1B": (2048, 8192, 512),
    "Phi-3-mini": (3072, 8192, 3072),
    "Qwen2.5-7B": (3584, 18944, 512),
    "Llama-3-8B": (4096, 14336, 1024),
    "Qwen3-32B": (5120, 25600, 1024),
    "Llama-3-70B": (8192, 28672, 1024),
}
_NAMED = (4096, 4096), (28672, 4096), (4096, 14336)
_DRAWN_FORMATS = "fp8_row", "fp8_128x128", "mxfp4", "nvfp4"
_DRAWS, _LAYERS = 40, 6


@dataclasses.dataclass(frozen=True)
class Case:
    group: str
    format: str
    m: int
    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16
    act_format: str | None = None

    def __str__(self) -> str:
        return f"{self.format} {self.m}x{self.n}x{self.k}, {self.act_format or str(self.dtype).removeprefix('torch.')}"


def measure() -> Iterator[Row]:
    yield _layer()
    yield from map(_race, _cases(int(os.environ.get("SEED", "0"))))


def measure_elements() -> Iterator[Row]:
    for m, (n, k) in itertools.product((1, 16, 64, 4096), _NAMED[:2]):
        peer = _race(Case("", "nvfp4", m, n, k))
        for format, group in {"int4_1x32": INT4, "int4_1x128": INT4, "mxfp6": FP6}.items():
            yield dataclasses.replace(_race(Case(group, format, m, n, k)), peer="NVFP4", peer_us=peer.ours_us)


def _layer() -> Row:
    """Attention is left out: q stands in for its result."""
    hidden, inner, keys = _WIDTHS["Llama-3-8B"]
    shapes = (hidden + 2 * keys, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)
    x, weights = randn(1, hidden), [torch_bridge.quantize(randn(n, k) * k**-0.5, "nvfp4") for n, k in shapes]

    @torch_bridge.wrap
    def ours(x: jax.Array, qkv: jaxq.QArray, o: jaxq.QArray, gate_up: jaxq.QArray, down: jaxq.QArray) -> jax.Array:
        x = jaxq.linear(jaxq.linear(x, qkv)[:, :hidden], o, residual=x)
        return jaxq.linear(jaxq.swiglu_linear(x, gate_up), down, residual=x)

    def peer(x: Tensor, qkv: Tensor, o: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        x = torch.addmm(x, (x @ qkv.T)[:, :hidden], o.T)
        gate, up = (x @ gate_up.T).chunk(2, -1)
        return torch.addmm(x, torch.nn.functional.silu(gate) * up, down.T)

    packed = [jax.tree.map(Tensor.clone, weights) for _ in range(_LAYERS)]
    wide = [[torch_bridge.dequantize(w, x.dtype) for w in weights] for _ in range(_LAYERS)]
    want = peer(x, *wide[0])
    require((ours(x, *weights) - want).norm() <= 0.02 * want.norm(), LAYER)
    graphs = {
        "ours": capture(lambda: [ours(x, *layer) for layer in packed])[0],
        "peer": capture(lambda: [peer(x, *layer) for layer in wide])[0],
    }
    times = race_graphs(graphs, ROUNDS)
    return Row(LAYER, "nvfp4, 1 row", times["ours"] / _LAYERS, "torch in bf16", times["peer"] / _LAYERS)


def _cases(seed: int) -> Iterator[Case]:
    for format, (n, k) in itertools.product(("mxfp4", "nvfp4"), _NAMED):
        yield from (Case(ONE_OR_16 if m <= 16 else SOME, format, m, n, k) for m in (1, 16, 32, 64))
        yield Case(MXFP4_BY_FP8 if format == "mxfp4" else NVFP4_BY_FP8, format, 4096, n, k, act_format="fp8_row")
    yield from (Case(GRADIENT, format, 4096, 14336, 4096) for format in _DRAWN_FORMATS)
    for format, m in itertools.product(("fp8_row", "nvfp4"), (3, 48, 500, 3000)):
        yield Case(SMALL, format, m, 1536, 576, act_format="fp8_row")
    draw = random.Random(seed)
    for _ in range(_DRAWS):
        hidden, inner, keys = draw.choice(list(_WIDTHS.values()))
        n, k = draw.choice([(hidden, hidden), (keys, hidden), (inner, hidden), (hidden, inner)])
        format, dtype = draw.choice(_DRAWN_FORMATS), draw.choice([torch.bfloat16, torch.float16])
        yield Case(LARGE if n * k >= 8e6 else SMALL, format, round(2 ** draw.uniform(0, 13)), n, k, dtype)


def _race(case: Case) -> Row:
    is_gradient = case.group == GRADIENT
    x = randn(case.m, case.n if is_gradient else case.k).to(case.dtype)
    q = torch_bridge.quantize(randn(case.n, case.k) / 64, case.format)
    product = _pulled_back if is_gradient else functools.partial(jaxq.linear, act_format=case.act_format)
    ours, peer = torch_bridge.wrap(product), torch.matmul if is_gradient else torch.nn.functional.linear
    rounded = torch_bridge.fake_quantize(x.float(), case.act_format) if case.act_format else x.float()
    want = peer(rounded, torch_bridge.dequantize(q, torch.float32))
    require((ours(x, q) - want).norm() <= 3e-3 * want.norm(), str(case))

    packed = copies_for_a_graph(q, case.m)
    wide = [torch_bridge.dequantize(q, torch.float32).to(case.dtype) for _ in packed]
    graphs = {
        "ours": capture(lambda: [ours(x, w) for w in packed])[0],
        "peer": capture(lambda: [peer(x, w) for w in wide])[0],
    }
    times = race_graphs(graphs, ROUNDS)
    return Row(case.group, str(case), times["ours"] / len(packed), "torch in 16 bits", times["peer"] / len(packed))


def _pulled_back(g: jax.Array, w: jaxq.QArray) -> jax.Array:
    return jax.vjp(lambda x: jaxq.linear(x, w), jnp.zeros((len(g), w.shape[1]), g.dtype))[1](g)[0]
