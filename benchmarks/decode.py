"""One decoding step of transformers models shaped like Llama-3-8B and Qwen3-30B-A3B, with random weights."""

from collections.abc import Callable, Iterator

import torch
import transformers

import torch_bridge
from benchmarks.clock import capture, race_graphs
from benchmarks.measurement import ROUNDS, Row, require
from benchmarks.torch_models import llama, random_model, with_shared_weights

FP8, FP4 = "decoding step, FP8 weights", "decoding step, FP4 weights"
NVFP4 = "decoding step, NVFP4 weights"
MIXTURE = "decoding step, a mixture of experts in NVFP4"
_FORMATS = {"fp8_row": FP8, "fp8_128x128": FP8, "mxfp4": FP4, "nvfp4": NVFP4}
_PROMPT, _CACHE = 128, 256


def measure() -> Iterator[Row]:
    model = llama()
    peer, _peer_state = _step(model)
    for format, group in _FORMATS.items():
        ours, _state = _step(torch_bridge.quantize_model(with_shared_weights(model), format))
        times = race_graphs({"ours": ours, "peer": peer}, ROUNDS)
        yield Row(group, f"Llama-3-8B in {format}", times["ours"], "bf16", times["peer"])


def measure_mixture() -> Iterator[Row]:
    """With half of its 48 layers, so that both models fit. The peer is the faster of torch's two ways with experts."""
    model = random_model(transformers.Qwen3MoeConfig(num_hidden_layers=24, head_dim=128, norm_topk_prob=True))
    steps = {"ours": _step(torch_bridge.quantize_model(with_shared_weights(model), "nvfp4"))}
    for implementation in ("grouped_mm", "batched_mm"):
        model.set_experts_implementation(implementation)
        steps[implementation] = _step(model)
    times = race_graphs({name: graph for name, (graph, _) in steps.items()}, ROUNDS)
    ours, peer = times.pop("ours"), min(times, key=times.__getitem__)
    yield Row(MIXTURE, "24 layers of Qwen3-30B-A3B in nvfp4", ours, f"bf16, {peer}", times[peer])


@torch.no_grad()
def _step(model: "transformers.PreTrainedModel") -> tuple[torch.cuda.CUDAGraph, Callable[[], torch.Tensor]]:
    """The graph, and what must outlive it."""
    cache = transformers.StaticCache(model.config, max_cache_len=_CACHE)
    tokens = torch.randint(model.config.vocab_size, (1, _PROMPT + 1), device=model.device)
    model(tokens[:, :-1], past_key_values=cache)
    # Each replay writes further on in the cache, where this mask hides it.
    mask = (torch.arange(_CACHE, device=model.device) <= _PROMPT)[None, None, None]
    position = torch.full((1, 1), _PROMPT, device=model.device)

    def step() -> torch.Tensor:
        return model(tokens[:, -1:], attention_mask=mask, position_ids=position, past_key_values=cache).logits

    eager = step()
    graph, logits = capture(step)
    require(torch.equal(logits, eager), "a decoding step")
    return graph, step
