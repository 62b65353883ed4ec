"""Mosaic's memory-bound kernels beside Triton's, which have the same bodies."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import torch

import jaxq
import torch_bridge
from benchmarks.clock import race
from benchmarks.measurement import ROUNDS, Copies, Row, randn
from benchmarks.memory_bound import SHAPE
from jaxq.formats.typing import PyTree
from jaxq.ops.experts import reference as experts
from jaxq.ops.quantize import reference as quantizers
from jaxq.runtime.dispatch import target_for

GROUP = "Mosaic beside Triton"
_FORMATS = "fp8", "fp8_row", "fp8_1x128", "fp8_128x128", "fp8_32x32", "mxfp8", "mxfp4", "nvfp4", "int4_1x32"


def measure() -> Iterator[Row]:
    x = randn(*SHAPE)
    for op, formats in ((jaxq.quantize, _FORMATS), (jaxq.fake_quantize, ("fp8", "nvfp4"))):
        for format in formats:
            yield _race(f"{op.__name__} {format}", functools.partial(op, format=format), x)
    yield _race("quantize fp8_row, 4096x14336", functools.partial(jaxq.quantize, format="fp8_row"), randn(4096, 14336))
    yield _race("dequantize nvfp4", jaxq.dequantize, torch_bridge.quantize(x, "nvfp4"))
    yield _race("swiglu_qdq", jaxq.swiglu_qdq, x, randn(*SHAPE))
    yield _race("training's maxima", _step(quantizers.maxima), x, None)
    for each in map(jaxq.get_format, ("fp8", "fp8_1x128", "fp8_128x128")):
        cast = _step(quantizers.cast, formats=(each, each), measures=each.per_tensor)
        scale = torch.ones(1, 1, device="cuda") if each.per_tensor else None
        yield _race(f"training's cast to {each.name}", cast, x, (scale, scale))
    variant = jaxq.get_variant("deepseek_v41")
    steps = {
        "sort_slots": _step(experts.sort_slots, experts=128, format=variant.act_format),
        "activate": _step(experts.activate, variant=variant),
        "combine": _step(experts.combine, dtype=jax.numpy.dtype("bfloat16")),
    }
    for tokens, (name, step) in itertools.product((1, 32, 8192), steps.items()):
        yield _race(f"{name}, {tokens} tokens", step, *_slots(name, tokens))
    for rows in (1, 16):
        yield _race(f"markov_logits, {rows} rows", jaxq.markov_logits, *_head(rows))


def _race(work: str, op: Callable[..., PyTree], *inputs: PyTree) -> Row:
    copies = Copies(*inputs)
    times = race(
        {each: copies.in_jax(jax.jit(functools.partial(op, backend=each))) for each in ("mosaic", "triton")}, ROUNDS
    )
    return Row(GROUP, work, times["mosaic"], "Triton", times["triton"])


def _step(reference: Callable[..., PyTree], **options: PyTree) -> Callable[..., PyTree]:
    return lambda *args, backend: target_for("step", backend).run(reference, *args, **options)


def _slots(step: str, tokens: int) -> list[PyTree]:
    weights, ids = torch.rand(tokens, 128, device="cuda").topk(3)
    if step == "sort_slots":
        return [randn(tokens, 5120), ids.int(), weights]
    if step == "activate":
        return [randn(ids.numel(), 2, 2304), weights.view(-1, 1)]
    return [
        randn(ids.numel(), 5120),
        torch.randperm(ids.numel(), device="cuda").int().view_as(ids),
        None,
        weights,
        None,
    ]


def _head(rows: int, vocabulary: int = 129280) -> list[PyTree]:
    tokens = torch.arange(rows, device="cuda").int()
    return [randn(rows, vocabulary).float(), tokens, randn(vocabulary, 256), randn(vocabulary, 256)]
