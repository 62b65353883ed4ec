"""transformers' plain `generate()` in wall time, on a model shaped like Llama-3-8B."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import transformers

import torch_bridge
from benchmarks.decode import llama, with_shared_weights
from benchmarks.measurement import Count, Row

TOKENS, NEW_LENGTH, WARM_UP = "plain generate()", "a new prompt length", "warm-up"
_PROMPT, _REPLY, _NEW_LENGTHS, _RUNS = 128, 32, (37, 300, 1100), 3


def measure() -> Iterator[Row | Count]:
    """The warm-up is cold with `JAXQ_CACHE=off`, and otherwise that of a second process from the second run on."""
    peer = llama()
    _reply(peer, _PROMPT, 2)
    peers_first = {length: _seconds(functools.partial(_reply, peer, length, 1)) for length in _NEW_LENGTHS}
    for longer, (format, act_format) in enumerate([("nvfp4", None), ("fp8_row", "fp8_row")], 1):
        ours = torch_bridge.quantize_model(with_shared_weights(peer), format, act_format=act_format)
        yield Count(
            WARM_UP, f"{format}, seconds", _seconds(functools.partial(torch_bridge.warm_up, _reply, ours, _PROMPT, 2))
        )
        for length, peers in peers_first.items():
            # A length of its own, since torch also prepares its attention for each.
            stall = _seconds(functools.partial(_reply, ours, length + longer, 1)) - peers
            yield Count(NEW_LENGTH, f"{format}, seconds beyond bf16's for about {length} tokens", stall)
        turns = [
            [_seconds(functools.partial(_reply, each, _PROMPT, _REPLY)) for each in (ours, peer)] for _ in range(_RUNS)
        ]
        own, peers = (1e6 * statistics.median(each) / _REPLY for each in zip(*turns, strict=True))
        yield Row(TOKENS, f"{format}, a token of {_REPLY} after {_PROMPT}", own, "bf16", peers)


def _reply(model: "transformers.PreTrainedModel", prompt: int, tokens: int) -> None:
    ids = torch.randint(model.config.vocab_size, (1, prompt), device=model.device)
    reply = model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=tokens, max_new_tokens=tokens)
    reply.tolist()  # It waits for the GPU.


def _seconds(call: Callable[[], None]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
