"""jaxq's ops for torch tensors. Each has the arguments of its namesake, and raises RuntimeError for a bad call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

import jaxq
from torch_bridge.call import wrap
from torch_bridge.qtensor import QTensor

Format = str | jaxq.Format
Scale = torch.Tensor | float | None
Seed = torch.Tensor | int | None


def _seeded(op: Callable[..., Any]) -> Callable[..., Any]:
    def call(x: jax.Array, format: Format, seed: jax.Array | None, **options: Any) -> Any:
        return op(x, format, key=None if seed is None else jax.random.key(seed), **options)

    return call


def _seed(key: Seed, x: torch.Tensor) -> Seed:
    """As a tensor, so that a new seed is not a new program."""
    return torch.full((), key, device=x.device) if isinstance(key, int) else key


_quantize = wrap(_seeded(jaxq.quantize), differentiable=False)
_from_parts = wrap(jaxq.QArray.from_parts, differentiable=False)
_dequantize = wrap(jaxq.dequantize, differentiable=False)
_fake_quantize = wrap(_seeded(jaxq.fake_quantize))
_amax = wrap(jaxq.amax, differentiable=False)
_linear = wrap(jaxq.linear)
_act_qdq = wrap(jaxq.act_qdq)
_swiglu_qdq = wrap(jaxq.swiglu_qdq)
_rmsquant = wrap(jaxq.rmsquant, differentiable=False)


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
    """`jaxq.linear`."""
    return _linear(
        x,
        w,
        bias,
        act_format=act_format,
        act_scale=act_scale,
        out_dtype=out_dtype,
        fast_accum=fast_accum,
        backend=backend,
    )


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
    weight: torch.Tensor,
    permutation: torch.Tensor,
    signs: torch.Tensor,
    bounds: torch.Tensor,
    rms_eps: float = 1e-6,
    *,
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`jaxq.rmsquant`."""
    return _rmsquant(x, weight, permutation, signs, bounds, rms_eps=rms_eps, backend=backend)
