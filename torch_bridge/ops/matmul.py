"""The products."""

import torch

import jaxq
from torch_bridge.ops.arguments import Format, Scale, refuse_out_of_range, under_autocast
from torch_bridge.runtime.qtensor import QTensor
from torch_bridge.runtime.wrapper import define_op

_linear = define_op("linear", jaxq.linear, row_arguments=1, by_row=True, takes_extent=True)
_residual_linear = define_op(
    "residual_linear",
    lambda x, residual, *others, **options: jaxq.linear(x, *others, residual=residual, **options),
    row_arguments=2,
    by_row=True,
    takes_extent=True,
)
_swiglu_linear = define_op("swiglu_linear", jaxq.swiglu_linear, row_arguments=1, by_row=True, takes_extent=True)
_batched_linear = define_op("batched_linear", jaxq.batched_linear, row_arguments=1, row_rank=2, by_row=True)
_grouped_linear = define_op("grouped_linear", jaxq.grouped_linear, row_arguments=1)


def linear(
    x: torch.Tensor | QTensor,
    w: torch.Tensor | QTensor,
    bias: torch.Tensor | None = None,
    *,
    act_format: Format | None = None,
    act_scale: Scale = None,
    residual: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    backend: str | None = None,
) -> torch.Tensor:
    """`jaxq.linear`. Under autocast, x, w and bias are cast as torch's own are, and a residual keeps its type."""
    cast, w, bias = under_autocast(x, w, bias)
    options = {"act_format": act_format, "act_scale": act_scale, "fast_accum": fast_accum, "backend": backend}
    if residual is None:
        return _linear(cast, w, bias, out_dtype=out_dtype, **options)
    if isinstance(residual, torch.Tensor) and torch.is_autocast_enabled(residual.device.type):
        out_dtype = out_dtype or residual.dtype
    return _residual_linear(cast, residual, w, bias, out_dtype=out_dtype, **options)


def swiglu_linear(
    x: torch.Tensor | QTensor,
    gate_up: torch.Tensor | QTensor,
    bias: torch.Tensor | None = None,
    *,
    act_format: Format | None = None,
    act_scale: Scale = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """`jaxq.swiglu_linear`, under autocast as `linear` is."""
    return _swiglu_linear(
        *under_autocast(x, gate_up, bias),
        act_format=act_format,
        act_scale=act_scale,
        out_dtype=out_dtype,
        backend=backend,
    )


def batched_linear(
    x: torch.Tensor,
    w: torch.Tensor | QTensor,
    *,
    out_dtype: torch.dtype | None = None,
    out_format: Format | None = None,
    backend: str | None = None,
) -> torch.Tensor | QTensor:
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
