"""The operators that round activations."""

import torch
from torch import Tensor

from torch_bridge import ops

SWIGLU_LIMIT = 10.0


def act_qdq(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Rounds bf16 `[..., K]` to MXFP8 and back."""
    if x.dtype != torch.bfloat16:
        raise TypeError(f"x is {x.dtype}, but must be torch.bfloat16; convert it first")
    if x.ndim == 0 or x.shape[-1] % 32:
        raise ValueError(f"x has shape {list(x.shape)}, but its last axis must be a multiple of 32")
    _check_out(out, x.shape)
    return _deliver(ops.act_qdq(x), out)


def swiglu_qdq(g: Tensor, u: Tensor, rw: Tensor, out: Tensor | None = None) -> Tensor:
    """Applies the clamped SwiGLU to `[T, k, I]` twice, weights it by `[T, k]`, and rounds it, as bf16 `[T * k, I]`."""
    if g.ndim != 3 or u.shape != g.shape or rw.shape != g.shape[:2]:
        raise ValueError(
            f"g is {list(g.shape)}, u {list(u.shape)} and rw {list(rw.shape)}, "
            "but they must be [T, k, I] twice and [T, k]"
        )
    if not (g.is_contiguous() and u.is_contiguous() and rw.is_contiguous()):
        raise ValueError("g, u and rw must be contiguous; call .contiguous() first")
    if g.shape[2] % 64:
        raise ValueError(f"g has shape {list(g.shape)}, but its last axis must be a multiple of 64")
    _check_out(out, torch.Size((g.shape[0] * g.shape[1], g.shape[2])))
    return _deliver(ops.swiglu_qdq(g, u, rw, limit=SWIGLU_LIMIT).flatten(0, 1), out)


def _check_out(out: Tensor | None, shape: torch.Size) -> None:
    if out is not None and (out.shape, out.dtype) != (shape, torch.bfloat16):
        raise ValueError(f"out is {out.dtype} {list(out.shape)}, but must be torch.bfloat16 {list(shape)}")


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)
