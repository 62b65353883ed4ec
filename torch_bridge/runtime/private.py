"""Every use of a private torch name."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree

from torch_bridge.runtime.typing import PyTree

Subclass = TypeVar("Subclass", bound=torch.Tensor)


def is_intercepted() -> bool:
    """Whether a dispatch mode, a `torch.func` transform or a tracer wants to see every op."""
    return bool(
        torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    )


def has_tangents(tensors: Sequence[torch.Tensor]) -> bool:
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def spare_from_broadcasts(model: torch.nn.Module, buffers: Sequence[str]) -> None:
    """`DistributedDataParallel(model)` then leaves each rank its own."""
    spared = {*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *buffers}
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(spared))


def without_storage(kind: type[Subclass], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Subclass:
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def map_instances(kind: type[Subclass], function: Callable[[Subclass], torch.Tensor], tree: PyTree) -> PyTree:
    return _pytree.tree_map_only(kind, function, tree)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """What `torch.compile` and `DistributedDataParallel` were given."""
    is_parallel = isinstance(model, torch.nn.parallel.DistributedDataParallel)
    inner = model._modules.get("module" if is_parallel else "_orig_mod")
    return model if inner is None else unwrapped(inner)


def current_stream(device_index: int) -> int:
    """`torch.cuda.current_stream(device_index).cuda_stream`, many times sooner."""
    return torch._C._cuda_getCurrentRawStream(device_index)
