"""The `wo_a_w8` adapter: SGLang's attention output projection for DeepSeek V4.1, on an FP8 twin of its bf16 weight."""

import weakref
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import jaxq
from torch_bridge import ops
from torch_bridge.runtime.qtensor import QTensor
from torch_bridge.runtime.typing import TreeFunction
from torch_bridge.runtime.wrapper import define_op

_ROWS, _DEPTH, _MOST_GROUPS = 1024, 4096, 8
_PATCHED = ("wo_a_bf16_small_batch", "wo_a_bf16_small_batch_mxfp8")
_EXPECTED = (*_PATCHED, "_wo_a_reduce", "_quantize_partial")

_twins: dict[int, QTensor] = {}  # By the address of the weight.


def make_twin(w: Tensor) -> tuple[Tensor, Tensor] | None:
    """Packs bf16 `[G, R, D]` as E4M3 and E8M0 bytes `[G, R / 32, D / 32]`, or returns None if that is not exact."""
    if w.dtype != torch.bfloat16 or w.ndim != 3 or w.shape[1] % 32 or w.shape[2] % 32:
        raise ValueError(
            f"w is {w.dtype} {list(w.shape)}, but must be bfloat16 [G, R, D], with R and D multiples of 32"
        )
    q, exact = ops.lossless_twin(w)
    return (q.codes, q.scales.view(torch.uint8)) if exact else None


def register_twin(w: Tensor) -> bool:
    """Lets the patched kernels use a twin in this weight's place while its memory lives, and tells if it has one.

    Repeat it if w changes.
    """
    view = _wo_a_view(w)
    twin = None if view is None else make_twin(view)
    _twins.pop(w.data_ptr(), None)
    if twin is not None:
        _twins[w.data_ptr()] = QTensor(twin[0], twin[1].view(torch.float8_e8m0fnu), None, jaxq.get_format("fp8_32x32"))
        weakref.finalize(w.untyped_storage(), _twins.pop, w.data_ptr(), None)
    return twin is not None


def _wo_a_view(w: object) -> Tensor | None:
    """Views a bf16 tensor as `[G, 1024, 4096]`, with G from 1 to 8, or returns None if it cannot be."""
    if not isinstance(w, Tensor) or w.dtype != torch.bfloat16:
        return None
    groups, rest = divmod(w.numel(), _ROWS * _DEPTH)
    if rest or not 1 <= groups <= _MOST_GROUPS:
        return None
    if w.shape == (groups, _ROWS, _DEPTH):
        return w.contiguous()
    return w.view(groups, _ROWS, _DEPTH) if w.is_contiguous() else None


def _patch_kernels(model_module: ModuleType, kernel_module: ModuleType) -> None:
    """Sends weights that have a twin to our product. If either module is not as expected, nothing changes."""
    kernel_name = getattr(kernel_module, "__name__", kernel_module)
    for name in _EXPECTED:
        if not hasattr(kernel_module, name):
            raise RuntimeError(f"{kernel_name} has no {name}, so it is not the version that this patch is for")
    for name in _PATCHED:
        if not hasattr(model_module, name) or getattr(model_module, name) is not getattr(kernel_module, name):
            raise RuntimeError(
                f"{getattr(model_module, '__name__', 'the model module')}.{name} is not {kernel_name}.{name}"
            )
    for name, product in zip(_PATCHED, (ops.batched_linear, _mxfp8_product), strict=True):
        wrapper = _preferring_twin(product, getattr(kernel_module, name))
        setattr(model_module, name, wrapper)
        setattr(kernel_module, name, wrapper)


def _preferring_twin(product: TreeFunction, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def wrapper(x: Tensor, weight: Tensor) -> Tensor:
        twin = _twins.get(weight.data_ptr())
        return original(x, weight) if twin is None or twin.shape.numel() != weight.numel() else product(x, twin)

    return wrapper


def _jax_mxfp8_product(x: jax.Array, w: jaxq.QArray) -> tuple[jax.Array, jax.Array]:
    q = jaxq.batched_linear(x, w, out_format="mxfp8")
    assert isinstance(q, jaxq.QArray)
    codes, scales = q.codes.view(jnp.uint8), q.scales.view(jnp.uint8)
    # SGLang multiplies a block of the smallest scale by zero, which leaves only the signs.
    codes = jnp.where(jnp.repeat(scales == 0, 32, -1), codes & 0x80, codes)
    return codes.view(q.codes.dtype), jaxq.swizzle_scales(scales)


_mxfp8_product = define_op("wo_a_w8.mxfp8_product", _jax_mxfp8_product, differentiable=False)
