"""Rotated 4-bit layers. A `jaxq.RotatedArray` or a `jaxq.Rotation` holds tensors here."""

import jax
import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

import jaxq
from jaxq import RotatedArray, Rotation
from torch_bridge.ops.arguments import refuse_out_of_range, under_autocast
from torch_bridge.runtime.program import as_runtime_errors
from torch_bridge.runtime.typing import PyTree
from torch_bridge.runtime.wrapper import define_op


# Only codes and norms have rows, and so they travel apart from their rotation.
def _quantize_in_jax(x: jax.Array, rotation: Rotation, **options: PyTree) -> tuple[jax.Array, jax.Array]:
    return jaxq.quantize_rotated(x, rotation, **options)[:2]


def _dequantize_in_jax(coded: tuple[jax.Array, jax.Array], rotation: Rotation, dtype: np.dtype) -> jax.Array:
    return jaxq.dequantize_rotated(RotatedArray(*coded, *rotation), dtype)


def _linear_in_jax(x: PyTree, rotation: Rotation | None, *args: PyTree, **options: PyTree) -> jax.Array:
    return jaxq.rotated_linear(x if rotation is None else RotatedArray(x[0], x[1], *rotation), *args, **options)


_quantize = define_op("quantize_rotated", _quantize_in_jax, differentiable=False, row_arguments=1)
_dequantize = define_op("dequantize_rotated", _dequantize_in_jax, differentiable=False, row_arguments=1)
_linear = define_op("rotated_linear", _linear_in_jax, row_arguments=1, by_row=True)
_rmsquant = define_op("rmsquant", jaxq.rmsquant, differentiable=False, row_arguments=1, by_row=True)


def rotation(width: int, seed: int = 0, *, device: torch.device | str | None = None) -> Rotation:
    """Draws the rotation for rows of some width: [`jaxq.Rotation.from_seed`][], with tensors on `device`."""
    return _seeded(width, seed, device)


def _seeded(width: int, seed: int, device: torch.device | str | None) -> Rotation:
    width = int(guard_scalar(width)) if torch.compiler.is_compiling() else width
    return Rotation(*[torch.asarray(each, device=device, copy=True) for each in _drawn(width, seed)])


@torch.compiler.assume_constant_result
def _drawn(width: int, seed: int) -> tuple[Tensor, ...]:
    """TorchDynamo cannot trace NumPy's generator."""
    with as_runtime_errors():
        return tuple(map(torch.from_numpy, Rotation.from_seed(width, seed)))


def quantize_rotated(
    x: Tensor,
    rotation: Rotation | None = None,
    *,
    norm_weight: Tensor | None = None,
    rms_eps: float = 1e-6,
    backend: str | None = None,
) -> RotatedArray:
    """Rotates each row and codes it in 4 bits: [`jaxq.quantize_rotated`][] for tensors, which its result holds too.

    A rotation comes from `torch_bridge.rotation`. Of its values, only the permutation's range is checked, on the CPU.
    """
    if not isinstance(x, Tensor) or not x.ndim:
        raise RuntimeError(f"x is {described(x)}; pass a tensor [..., D]")
    if rotation is None:
        rotation = _seeded(x.shape[-1], 0, x.device)
    elif not isinstance(rotation, Rotation) or not all(isinstance(each, Tensor) for each in rotation):
        raise RuntimeError(f"rotation is {described(rotation)}; pass one of tensors, from torch_bridge.rotation")
    else:
        refuse_out_of_range("permutation", rotation.permutation, 0, rotation.permutation.numel() - 1)
    codes, norms = _quantize(x, rotation, norm_weight=norm_weight, rms_eps=rms_eps, backend=backend)
    return RotatedArray(codes, norms, *rotation)


def dequantize_rotated(q: RotatedArray, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Decodes a `RotatedArray` of tensors, as [`jaxq.dequantize_rotated`][] does."""
    _check_rotated("q", q)
    return _dequantize((q.codes, q.norms), Rotation(q.permutation, q.signs), dtype)


def rotated_linear(
    x: Tensor | RotatedArray,
    w: RotatedArray,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    rms_eps: float = 1e-6,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """Computes `x @ w.T + bias` with both operands in 4 bits: [`jaxq.rotated_linear`][] for tensors.

    Under autocast, x and the bias are cast as `linear`'s are. Operands with different rotations give NaN.
    """
    _check_rotated("w", w)
    x, bias = under_autocast(x, bias)
    first = ((x.codes, x.norms), Rotation(x.permutation, x.signs)) if isinstance(x, RotatedArray) else (x, None)
    return _linear(*first, w, bias, norm_weight=norm_weight, rms_eps=rms_eps, out_dtype=out_dtype, backend=backend)


def _check_rotated(name: str, q: object) -> None:
    if not isinstance(q, RotatedArray):
        raise RuntimeError(f"{name} is a {type(q).__name__}; pass a RotatedArray, from torch_bridge.quantize_rotated")


def described(value: object) -> str:
    return f"a tensor {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def rmsquant(
    x: Tensor,
    weight: Tensor | None,
    permutation: Tensor,
    signs: Tensor,
    bounds: Tensor,
    rms_eps: float = 1e-6,
    *,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Applies RMSNorm, rotates each row and codes it in 4 bits: [`jaxq.rmsquant`][] for tensors."""
    return _rmsquant(x, weight, permutation, signs, bounds, rms_eps=rms_eps, backend=backend)
