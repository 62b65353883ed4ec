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
    """Computes `x @ w.T + bias`, where either operand may be a `QTensor`: [`jaxq.linear`][] for tensors.

    Under autocast, x, w and the bias are cast as for torch's own `linear`, and a residual keeps its type.

    Example:
        ```python
        x, w = torch.randn(4, 32, requires_grad=True), torch_bridge.quantize(torch.randn(8, 32), "fp8_row")
        torch_bridge.linear(x, w, act_format="fp8_row").sum().backward()
        ```
    """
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
    """Runs an MLP's gate and up projections and their SwiGLU: [`jaxq.swiglu_linear`][] for tensors.

    Under autocast, its operands are cast as `linear`'s are.
    """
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
    """Multiplies each part of an input by a weight of its own: [`jaxq.batched_linear`][] for tensors."""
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
    """Multiplies each group of rows by its own expert's weight: [`jaxq.grouped_linear`][] for tensors.

    The sizes are checked on the CPU. On a GPU, a negative size counts as zero, and groups are cut off at the last row.
    """
    if isinstance(x, (torch.Tensor, QTensor)) and isinstance(group_sizes, torch.Tensor) and group_sizes.is_cpu:
        refuse_out_of_range("group_sizes", group_sizes, 0, x.shape[0])
        refuse_out_of_range("the sum of group_sizes", group_sizes.sum(), 0, x.shape[0])
    return _grouped_linear(x, w, group_sizes, bias, act_format=act_format, out_dtype=out_dtype, backend=backend)
