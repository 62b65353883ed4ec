"""Tensors across DLPack."""

from typing import overload

import jax
import numpy as np
import torch

import jaxq
from torch_bridge.runtime.devices import jax_device
from torch_bridge.runtime.dtypes import to_jax_dtype
from torch_bridge.runtime.loans import lend
from torch_bridge.runtime.qtensor import QTensor, as_qarray, as_qtensor

_CPU_ALIGNMENT, _CUDA_ALIGNMENT = 64, 256  # What XLA's kernels may assume of a buffer.


@overload
def to_jax(t: torch.Tensor) -> jax.Array: ...
@overload
def to_jax(t: QTensor) -> jaxq.QArray: ...
@overload
def to_jax(t: jaxq.RotatedArray) -> jaxq.RotatedArray: ...
def to_jax(t: torch.Tensor | QTensor | jaxq.RotatedArray) -> jax.Array | jaxq.QArray | jaxq.RotatedArray:
    """Hands a tensor to JAX, on the same device, and without a copy if it is contiguous and aligned.

    So leave the tensor unchanged for as long as JAX uses it. A `QTensor` arrives as a `QArray`, a `RotatedArray` as
    itself, and packed FP4 as `uint8`.

    Raises:
        RuntimeError: For a 64-bit type, unless `jax_enable_x64` is on.

    Example:
        ```python
        array = torch_bridge.to_jax(torch.ones(4, 8))
        ```
    """
    if isinstance(t, QTensor):
        return as_qarray(jax.tree.map(to_jax, t))
    if isinstance(t, jaxq.RotatedArray):
        return jax.tree.map(to_jax, t)
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"got a {type(t).__name__}; pass a torch.Tensor, a QTensor or a RotatedArray")
    device, t = jax_device(t.device), _unpacked(plain(t))
    dtype = to_jax_dtype(t.dtype)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise RuntimeError(
            f"the tensor is {t.dtype}, which JAX would narrow; convert it to 32 bits, or enable jax_enable_x64"
        )
    if t.numel() == 0:
        return jax.device_put(np.empty(t.shape, dtype), device)
    t = t.view(-1).view(t.shape)  # This resets the strides of axes of length 1.
    with torch.cuda.device(t.device if t.is_cuda else -1):
        return jax.dlpack.from_dlpack(lend(t))


@overload
def to_torch(a: jax.Array) -> torch.Tensor: ...
@overload
def to_torch(a: jaxq.QArray) -> QTensor: ...
@overload
def to_torch(a: jaxq.RotatedArray) -> jaxq.RotatedArray: ...
def to_torch(a: jax.Array | jaxq.QArray | jaxq.RotatedArray) -> torch.Tensor | QTensor | jaxq.RotatedArray:
    """Hands an array to torch, on the same device and without a copy, once JAX has computed it.

    So clone the tensor before writing to it, if JAX still uses the array. A `QArray` arrives as a `QTensor`, and a
    `RotatedArray` as itself.

    Raises:
        RuntimeError: If the array lies on several devices.

    Example:
        ```python
        tensor = torch_bridge.to_torch(jnp.ones((4, 8)))
        ```
    """
    if isinstance(a, jaxq.QArray):
        return as_qtensor(jax.tree.map(to_torch, a))
    if isinstance(a, jaxq.RotatedArray):
        return jax.tree.map(to_torch, a)
    if not isinstance(a, jax.Array):
        raise TypeError(f"got a {type(a).__name__}; pass a jax.Array, a QArray or a RotatedArray")
    if len(a.devices()) > 1:
        raise RuntimeError(
            f"the array lies on {len(a.devices())} devices, and a tensor on one; jax.device_put it on one first"
        )
    return torch.from_dlpack(a.block_until_ready())


def plain(t: torch.Tensor) -> torch.Tensor:
    """The tensor as XLA can read it: compact, aligned, and without lazy flags. It is copied only if need be."""
    if t.layout is not torch.strided:
        raise RuntimeError(f"the tensor's layout is {t.layout}, which JAX cannot take; call .to_dense() first")
    if t.is_contiguous() and not (t.data_ptr() % alignment_for(t) or t.is_neg() or t.is_conj()):
        return t
    return _unpacked(t).clone(memory_format=torch.contiguous_format).resolve_conj().resolve_neg()


def alignment_for(t: torch.Tensor) -> int:
    return _CUDA_ALIGNMENT if t.is_cuda else _CPU_ALIGNMENT


def as_bytes(t: torch.Tensor) -> torch.Tensor:
    """A flat view of a plain tensor."""
    return t.detach().as_strided((t.numel(),), (1,)).view(torch.uint8)


def _unpacked(t: torch.Tensor) -> torch.Tensor:
    return t.detach().view(torch.uint8) if t.dtype == torch.float4_e2m1fn_x2 else t.detach()
