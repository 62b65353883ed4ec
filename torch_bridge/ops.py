"""jaxq's ops for torch tensors. Each has the arguments of its namesake, and raises RuntimeError for a bad call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
import torch

import jaxq
from torch_bridge.qtensor import QTensor
from torch_bridge.wrapper import define_op, wrap

Format = str | jaxq.Format
Scale = torch.Tensor | float | None
Seed = torch.Tensor | int | None

_WIDE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _seeded(op: Callable[..., Any]) -> Callable[..., Any]:
    def call(x: jax.Array, format: Format, seed: jax.Array | None, **options: Any) -> Any:
        return op(x, format, key=None if seed is None else jax.random.key(seed), **options)

    return call


def _seed(key: Seed, x: torch.Tensor) -> Seed:
    """As a tensor, so that a new seed is not a new program."""
    return torch.full((), int(key), device=getattr(x, "device", None)) if isinstance(key, (int, np.integer)) else key


def under_autocast(x: Any, *others: Any) -> Sequence[Any]:
    """A product's arguments, as `torch.nn.functional.linear` would cast them."""
    if not isinstance(x, torch.Tensor) or not torch.is_autocast_enabled(kind := "cuda" if x.is_cuda else "cpu"):
        return x, *others
    dtype = torch.get_autocast_dtype(kind)
    return [t.to(dtype) if isinstance(t, torch.Tensor) and t.dtype in _WIDE_DTYPES else t for t in (x, *others)]


def refuse_out_of_range(name: str, values: Any, least: int, most: int) -> None:
    """Only where that needs no wait for a device."""
    if not torch.compiler.is_compiling() and type(values) is torch.Tensor and values.is_cpu:
        outside = values[(values.long() < least) | (values.long() > most)]
        if len(outside):
            raise RuntimeError(f"{name} holds {outside[0].item()}, but its values must be from {least} to {most}")


_quantize = define_op("quantize", _seeded(jaxq.quantize), differentiable=False, row_arguments=1)
_from_parts = define_op("from_parts", jaxq.QArray.from_parts, differentiable=False)
_dequantize = define_op("dequantize", jaxq.dequantize, differentiable=False, row_arguments=1)
_fake_quantize = define_op("fake_quantize", _seeded(jaxq.fake_quantize), row_arguments=1)
_amax = define_op("amax", jaxq.amax, differentiable=False, row_arguments=1)
_linear = define_op("linear", jaxq.linear, row_arguments=1)
_batched_linear = define_op("batched_linear", jaxq.batched_linear, row_arguments=1, row_rank=2)
_grouped_linear = define_op("grouped_linear", jaxq.grouped_linear, row_arguments=1)
_route = define_op("route", jaxq.route, row_arguments=1)
_moe_combine = define_op("moe_combine", jaxq.moe_combine, row_arguments=3, row_rank=2)
_markov_logits = define_op("markov_logits", jaxq.markov_logits, row_arguments=2)
_lossless_twin = define_op("lossless_twin", jaxq.lossless_twin, differentiable=False)
_act_qdq = define_op("act_qdq", jaxq.act_qdq, row_arguments=1)
_swiglu_qdq = define_op("swiglu_qdq", jaxq.swiglu_qdq, row_arguments=3)
_rmsquant = define_op("rmsquant", jaxq.rmsquant, differentiable=False, row_arguments=1)


def quantize(
    x: torch.Tensor, format: Format, *, scale: Scale = None, key: Seed = None, backend: str | None = None
) -> QTensor:
    """`jaxq.quantize`. `key` is an integer seed."""
    return _quantize(x, format, _seed(key, x), scale=scale, backend=backend)


def from_parts(
    codes: torch.Tensor, scales: torch.Tensor | float, format: Format, *, global_scale: Scale = None
) -> QTensor:
    """`jaxq.QArray.from_parts`. The tensors are copied."""
    return _from_parts(codes, scales, format, global_scale=global_scale)


def dequantize(q: QTensor, dtype: torch.dtype | None = None, *, backend: str | None = None) -> torch.Tensor:
    """`jaxq.dequantize`."""
    return _dequantize(q, dtype, backend=backend)


def fake_quantize(
    x: torch.Tensor,
    format: Format,
    *,
    tile: Sequence[int] | None = None,
    key: Seed = None,
    scale: Scale = None,
    dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """`jaxq.fake_quantize`. `key` is an integer seed."""
    return _fake_quantize(x, format, _seed(key, x), tile=tile, scale=scale, dtype=dtype, backend=backend)


def amax(x: torch.Tensor, *, backend: str | None = None) -> torch.Tensor:
    """`jaxq.amax`."""
    return _amax(x, backend=backend)


def linear(
    x: torch.Tensor | QTensor,
    w: torch.Tensor | QTensor,
    bias: torch.Tensor | None = None,
    *,
    act_format: Format | None = None,
    act_scale: Scale = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    backend: str | None = None,
) -> torch.Tensor:
    """`jaxq.linear`. Under autocast, floating-point arguments are cast as `torch.nn.functional.linear`'s are."""
    return _linear(
        *under_autocast(x, w, bias),
        act_format=act_format,
        act_scale=act_scale,
        out_dtype=out_dtype,
        fast_accum=fast_accum,
        backend=backend,
    )


def batched_linear(
    x: torch.Tensor,
    w: torch.Tensor | QTensor,
    *,
    out_dtype: torch.dtype | None = None,
    out_format: Format | None = None,
    backend: str | None = None,
) -> Any:
    """`jaxq.batched_linear`."""
    return _batched_linear(x, w, out_dtype=out_dtype, out_format=out_format, backend=backend)


def grouped_linear(
    x: torch.Tensor | QTensor,
    w: torch.Tensor | QTensor,
    group_sizes: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    act_format: Format | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """`jaxq.grouped_linear`. Sizes are checked on the CPU."""
    if isinstance(x, (torch.Tensor, QTensor)) and isinstance(group_sizes, torch.Tensor) and group_sizes.is_cpu:
        refuse_out_of_range("group_sizes", group_sizes, 0, x.shape[0])
        refuse_out_of_range("the sum of group_sizes", group_sizes.sum(), 0, x.shape[0])
    return _grouped_linear(x, w, group_sizes, bias, act_format=act_format, out_dtype=out_dtype, backend=backend)


def route(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    top_k: int,
    variant: str | jaxq.ExpertVariant = "swiglu",
) -> tuple[torch.Tensor, torch.Tensor]:
    """`jaxq.route`."""
    return _route(x, weight, bias, top_k=top_k, variant=variant)


def moe_combine(
    parts: torch.Tensor, shared: torch.Tensor | None, ids: torch.Tensor, *, backend: str | None = None
) -> torch.Tensor:
    """`jaxq.moe_combine`. Ids are checked on the CPU."""
    refuse_out_of_range("ids", ids, -1, 2**31 - 1)
    return _moe_combine(parts, shared, ids, backend=backend)


def markov_logits(
    base: torch.Tensor,
    prev: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    cache: jaxq.MarkovCache | None = None,
    *,
    backend: str | None = None,
) -> torch.Tensor:
    """`jaxq.markov_logits`. Tokens are checked on the CPU."""
    refuse_out_of_range("prev", prev, 0, len(w1) - 1)
    return _markov_logits(base, prev, w1, w2, cache, backend=backend)


def markov_cache(
    w1: torch.Tensor, w2: torch.Tensor, tokens: Iterable[int], *, backend: str | None = None
) -> jaxq.MarkovCache:
    """`jaxq.markov_cache`."""
    listed = list(tokens)
    return wrap(lambda w1, w2: jaxq.markov_cache(w1, w2, listed, backend=backend))(w1.detach(), w2.detach())


def lossless_twin(
    w: torch.Tensor, format: Format = "fp8_32x32", *, backend: str | None = None
) -> tuple[QTensor, torch.Tensor]:
    """`jaxq.lossless_twin`."""
    return _lossless_twin(w, format, backend=backend)


def act_qdq(x: torch.Tensor, *, backend: str | None = None) -> torch.Tensor:
    """`jaxq.act_qdq`."""
    return _act_qdq(x, backend=backend)


def swiglu_qdq(
    gate: torch.Tensor,
    up: torch.Tensor,
    route_weight: torch.Tensor | None = None,
    *,
    limit: float | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """`jaxq.swiglu_qdq`."""
    return _swiglu_qdq(gate, up, route_weight, limit=limit, backend=backend)


def rmsquant(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    permutation: torch.Tensor,
    signs: torch.Tensor,
    bounds: torch.Tensor,
    rms_eps: float = 1e-6,
    *,
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`jaxq.rmsquant`."""
    return _rmsquant(x, weight, permutation, signs, bounds, rms_eps=rms_eps, backend=backend)
