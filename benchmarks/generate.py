"""transformers' plain `generate()` in wall time, on a model shaped like Llama-3-8B."""

import functools
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import transformers

import torch_bridge
from benchmarks.clock import seconds
from benchmarks.measurement import Count, Row
from benchmarks.torch_models import llama, with_shared_weights

TOKENS, NEW_LENGTH = "plain generate()", "a new prompt length"
WARM_UP, WARM_UP_AGAIN = "warm-up", "warm-up in a second process"
FORMATS = {"nvfp4": None, "fp8_row": "fp8_row"}  # Of weights, and of activations.
_PROMPT, _REPLY, _NEW_LENGTHS, _RUNS = 128, 32, (37, 300, 1100), 3


def measure() -> Iterator[Row | Count]:
    peer = llama()
    for format in FORMATS:
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, JAXQ_CACHE=cache):
            ours, cold = warmed_up(peer, format)
            yield Count(WARM_UP, format, cold)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                yield Count(WARM_UP_AGAIN, format, process.submit(seconds_to_warm_up, format).result())
        yield from replies(ours, peer, format)


def warmed_up(peer: "transformers.PreTrainedModel", format: str) -> tuple["transformers.PreTrainedModel", float]:
    _reply(peer, _PROMPT, 2)  # What torch itself prepares is not counted.
    ours = torch_bridge.quantize_model(with_shared_weights(peer), format, act_format=FORMATS[format])
    return ours, seconds(functools.partial(torch_bridge.warm_up, _reply, ours, _PROMPT, 2))


def seconds_to_warm_up(format: str) -> float:
    return warmed_up(llama(), format)[1]


def replies(
    ours: "transformers.PreTrainedModel", peer: "transformers.PreTrainedModel", format: str
) -> Iterator[Row | Count]:
    for length in _NEW_LENGTHS:
        # Each has a length of its own, since torch also prepares its attention for each.
        lengths = (length + 2 * list(FORMATS).index(format) + side for side in range(2))
        peers, own = (seconds(functools.partial(_reply, *each, 1)) for each in zip((peer, ours), lengths, strict=True))
        yield Count(NEW_LENGTH, f"{format}, about {length} tokens", own - peers)
    turns = [[seconds(functools.partial(_reply, each, _PROMPT, _REPLY)) for each in (ours, peer)] for _ in range(_RUNS)]
    own, peers = (1e6 * statistics.median(each) / _REPLY for each in zip(*turns, strict=True))
    yield Row(TOKENS, f"Llama-3-8B in {format}", own, "bf16", peers)


def _reply(model: "transformers.PreTrainedModel", prompt: int, tokens: int) -> None:
    ids = torch.randint(model.config.vocab_size, (1, prompt), device=model.device)
    model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=tokens, max_new_tokens=tokens)
