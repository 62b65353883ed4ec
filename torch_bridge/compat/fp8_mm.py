"""AstrAI's per-tensor FP8 products. Operands are divided by their scales, correctly rounded."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import jaxq
from torch_bridge.runtime.wrapper import define_op

_BF16, _E4M3, _F32 = torch.bfloat16, torch.float8_e4m3fn, torch.float32


def fp8_mm(a: Tensor, b: Tensor, sx: Tensor, sw: Tensor) -> Tensor:
    """Quantizes bf16 `[M, K]` and bf16 `[N, K]`, each with its scale, and multiplies them to bf16 `[M, N]`."""
    _check_matrices(_BF16, a=a, b=b)
    _check_scalars(a, sx=sx, sw=sw)
    return _quantized_product(a, b, sx, sw)


def fp8_mm_prequant(a8: Tensor, b8: Tensor, scale: Tensor) -> Tensor:
    """Multiplies E4M3 `[M, K]` by E4M3 `[N, K]`, and by `scale`, to bf16 `[M, N]`."""
    _check_matrices(_E4M3, a8=a8, b8=b8)
    _check_scalars(a8, scale=scale)
    return _product(a8, b8, scale, 1.0, _BF16)


def fp8_mm_prequant_fp8(a8: Tensor, b8: Tensor, scale: Tensor, out_scale: Tensor) -> Tensor:
    """Multiplies E4M3 `[M, K]` by E4M3 `[N, K]`, and by both scales, to `[M, N]`, which is rounded once to E4M3."""
    _check_matrices(_E4M3, a8=a8, b8=b8)
    _check_scalars(a8, scale=scale, out_scale=out_scale)
    return _product(a8, b8, scale, out_scale, _E4M3)


def fp8_linear_forward_scaled(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    sx: Tensor,
    sw: Tensor,
    sx_inv: Tensor,
    sw_inv: Tensor,
    amax_x: Tensor,
    amax_w: Tensor,
) -> Tensor:
    """Runs a layer's forward pass in FP8, from bf16 `[..., K]` and `[N, K]` to `[..., N]`.

    The bias, `[N]`, may be empty. The amaxes are overwritten, and the inverses of the scales are ignored.
    """
    bias = None if bias is None or bias.numel() == 0 else bias
    _check_dtypes(_BF16, x=x, w=w, bias=bias)
    _check_scalars(x, sx=sx, sw=sw, amax_x=amax_x, amax_w=amax_w)
    y, largest_x, largest_w = _forward(x, w, bias, sx, sw)
    amax_x.copy_(largest_x)
    amax_w.copy_(largest_w)
    return y


def fp8_linear_backward_scaled(
    g: Tensor,
    x: Tensor,
    w: Tensor,
    masks: Sequence[int],
    sg: Tensor,
    sw: Tensor,
    sx: Tensor,
    sg_inv: Tensor,
    sw_inv: Tensor,
    sx_inv: Tensor,
    amax_g: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs a layer's backward pass in FP8, from bf16 `[..., N]`, `[..., K]` and `[N, K]` to `(dx, dw, db)`.

    Where `masks` holds 0, dx or dw is zeros and db is empty. `amax_g` is overwritten, and the inverses are ignored.
    """
    _check_dtypes(_BF16, g=g, x=x, w=w)
    _check_scalars(g, sg=sg, sw=sw, sx=sx, amax_g=amax_g)
    if len(masks) != 3:
        raise RuntimeError(f"masks is {list(masks)}, but must have 3 entries: for dx, dw and db")
    if min(g.ndim, x.ndim) < 1 or w.shape != (g.shape[-1], x.shape[-1]) or g.shape[:-1].numel() != x.shape[:-1].numel():
        raise RuntimeError(
            f"g is {list(g.shape)}, x {list(x.shape)} and w {list(w.shape)}, "
            "but they must be [..., N], [..., K] and [N, K]"
        )
    dx, dw, db, largest_g = _backward(g, x, w, sg, sx, sw, *(bool(mask) for mask in masks))
    amax_g.copy_(largest_g)
    return dx, dw, db


def _jax_quantized_product(a: jax.Array, b: jax.Array, sx: jax.Array, sw: jax.Array) -> jax.Array:
    return jaxq.linear(a, jaxq.quantize(b, "fp8", scale=sw), act_format="fp8", act_scale=sx)


def _jax_product(a: jax.Array, b: jax.Array, a_scale: jax.Array, b_scale: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return jaxq.linear(
        jaxq.QArray.from_parts(a, a_scale, "fp8"), jaxq.QArray.from_parts(b, b_scale, "fp8"), out_dtype=dtype
    )


def _jax_forward(
    x: jax.Array, w: jax.Array, bias: jax.Array | None, sx: jax.Array, sw: jax.Array
) -> tuple[jax.Array, ...]:
    y, saved = jaxq.training.forward(x, w, bias, scales=_scales(sx, sw, sx), wants=(False, False))
    return y, *saved.amaxes


def _scales(*scales: jax.Array) -> jax.Array:
    return jnp.stack([each.reshape(()) for each in scales])


def _jax_backward(
    g: jax.Array,
    x: jax.Array,
    w: jax.Array,
    sg: jax.Array,
    sx: jax.Array,
    sw: jax.Array,
    wants_dx: bool,
    wants_dw: bool,
    wants_db: bool,
) -> tuple[jax.Array, ...]:
    scales, g = _scales(sx, sw, sg), g.reshape(*x.shape[:-1], len(w))
    _, saved = jaxq.training.forward(x, w, scales=scales, wants=(wants_dx, wants_dw))
    dx, dw, db, amaxes = jaxq.training.backward(saved, g, w_dtype=w.dtype, scales=scales)
    assert amaxes is not None
    dx, dw = jnp.zeros_like(x) if dx is None else dx, jnp.zeros_like(w) if dw is None else dw
    return dx, dw, db[: len(db) * wants_db].astype(g.dtype), amaxes[2]


_quantized_product = define_op(
    "fp8_mm.quantized_product", _jax_quantized_product, differentiable=False, row_arguments=1
)
_product = define_op("fp8_mm.product", _jax_product, differentiable=False, row_arguments=1)
_forward = define_op("fp8_mm.forward", _jax_forward, differentiable=False, row_arguments=1)
_backward = define_op("fp8_mm.backward", _jax_backward, differentiable=False, row_arguments=2, row_results=1)


def _check_dtypes(dtype: torch.dtype, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype != dtype:
            raise RuntimeError(f"{name} is {tensor.dtype}, but must be {dtype}; convert it first")


def _check_matrices(dtype: torch.dtype, **tensors: Tensor) -> None:
    _check_dtypes(dtype, **tensors)
    for name, tensor in tensors.items():
        if tensor.ndim != 2:
            raise RuntimeError(f"{name} has shape {list(tensor.shape)}, but must be 2-D; flatten its leading axes")


def _check_scalars(operand: Tensor, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dtype != _F32 or tensor.shape not in ((), (1,)):
            seen = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, Tensor) else repr(tensor)
            raise RuntimeError(f"{name} is {seen}, but must be a tensor of one float32, 0-D or [1]")
        if tensor.device != operand.device:
            raise RuntimeError(
                f"{name} is on {tensor.device}, but the operands on {operand.device}; put them on one device"
            )
