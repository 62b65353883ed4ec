"""Mosaic's memory-bound kernels beside Triton's, which have the same bodies."""

import functools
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

Case = Callable[[], Row]


def measure() -> Iterator[Row]:
    return (case() for case in cases())


def cases() -> Iterator[Case]:
    def case(work: str, op: Callable[..., PyTree], inputs: Callable[[], list[PyTree]]) -> Case:
        return functools.partial(_race, work, op, inputs)

    for format in _FORMATS:
        for op in (jaxq.quantize, jaxq.fake_quantize):
            yield case(f"{op.__name__} {format}", functools.partial(op, format=format), _matrix)
    by_row = functools.partial(jaxq.quantize, format="fp8_row")
    yield case("quantize fp8_row, 4096x14336", by_row, lambda: [randn(4096, 14336)])
    yield case("dequantize nvfp4", jaxq.dequantize, lambda: [torch_bridge.quantize(randn(*SHAPE), "nvfp4")])
    yield case("swiglu_qdq", jaxq.swiglu_qdq, lambda: _matrix() + _matrix())
    yield case("training's maxima", _step(quantizers.maxima), lambda: [*_matrix(), None])
    for each in map(jaxq.get_format, ("fp8", "fp8_1x128", "fp8_128x128")):
        cast = _step(quantizers.cast, formats=(each, each), measures=each.per_tensor)
        yield case(f"training's cast to {each.name}", cast, functools.partial(_with_scales, each.per_tensor))
    variant = jaxq.get_variant("deepseek_v41")
    steps = {
        "sort_slots": _step(experts.sort_slots, experts=128, format=variant.act_format),
        "activate": _step(experts.activate, variant=variant),
        "combine": _step(experts.combine, dtype=jax.numpy.dtype("bfloat16")),
    }
    for tokens in (1, 32, 8192):
        yield from (
            case(f"{name}, {tokens} tokens", op, functools.partial(_slots, name, tokens)) for name, op in steps.items()
        )
    yield from (
        case(f"markov_logits, {rows} rows", jaxq.markov_logits, functools.partial(_head, rows)) for rows in (1, 16)
    )


def _race(work: str, op: Callable[..., PyTree], inputs: Callable[[], list[PyTree]]) -> Row:
    copies = Copies(*inputs())
    times = race(
        {each: copies.in_jax(jax.jit(functools.partial(op, backend=each))) for each in ("mosaic", "triton")}, ROUNDS
    )
    return Row(GROUP, work, times["mosaic"], "Triton", times["triton"])


def _step(reference: Callable[..., PyTree], **options: PyTree) -> Callable[..., PyTree]:
    return lambda *args, backend: target_for("step", backend).run(reference, *args, **options)


def _matrix() -> list[PyTree]:
    return [randn(*SHAPE)]


def _with_scales(is_given: bool) -> list[PyTree]:
    return [*_matrix(), (torch.ones(1, 1, device="cuda") if is_given else None,) * 2]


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
