"""Every use of a private torch name."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree

from torch_bridge.runtime.typing import PyTree

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.tensor import DTensor

Subclass = TypeVar("Subclass", bound=torch.Tensor)


def is_intercepted() -> bool:
    """Whether a dispatch mode, a `torch.func` transform or a tracer wants to see every op."""
    return bool(
        torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    )


def is_any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def members(module: torch.nn.Module) -> dict[str, PyTree]:
    """Its parameters, buffers and children, many times sooner than `getattr` gives them."""
    return {**module._parameters, **module._buffers, **module._modules}


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in module.__dict__


def guards_of(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """TorchDynamo's test for the same class, type, device, shape, strides and flags, under the same modes."""
    guards: PyTree = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def has_tangents(tensors: Sequence[torch.Tensor]) -> bool:
    return is_forward_mode() and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def spare_from_broadcasts(model: torch.nn.Module, buffers: Sequence[str]) -> None:
    """`DistributedDataParallel(model)` then leaves each rank its own."""
    spared = {*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *buffers}
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(spared))


def is_under_fsdp(module: torch.nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def gathered_dtypes(units: Iterable["FSDPModule"]) -> dict[torch.nn.Module, torch.dtype | None]:
    """Each module whose parameters these units shard, with the type that their policy casts them to."""
    return {
        module: each.mp_policy.param_dtype
        for each in _fsdp_parameters(units)
        for module in (each._module_info.module, *each._module_info.shared_modules)
    }


def gather_of(module: torch.nn.Module) -> tuple[list[torch.nn.Module], bool]:
    """The modules that hold this one's sharded weight, and whether fewer ranks share it after the forward pass."""
    from torch.distributed._composable_state import _module_state_mapping

    units: list[PyTree] = [each for each in _module_state_mapping if hasattr(each, "_get_fsdp_state")]
    own = next(
        each
        for each in _fsdp_parameters(units)
        if each._module_info.module is module and each._module_info.param_name == "weight"
    )
    return [module, *own._module_info.shared_modules], own.post_forward_mesh_info not in (None, own.mesh_info)


def writes(op: PyTree) -> bool:
    return op._schema.is_mutable


def forget_gathers(units: Iterable["FSDPModule"], modules: Container[torch.nn.Module]) -> None:
    """FSDP keeps the buffers of a parameter's first all-gather, and with them its type."""
    for each in _fsdp_parameters(units):
        if each._module_info.module in modules:
            each.all_gather_outputs = []
            vars(each).pop("_unsharded_param", None)
            each._init_extensions()


def _fsdp_parameters(units: Iterable["FSDPModule"]) -> Iterator["FSDPParam"]:
    for unit in units:
        state = unit._get_fsdp_state()
        # In older releases a unit has at most one group.
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        yield from (each for group in groups if group for each in group.fsdp_params)


def set_local_class(tensor: "DTensor", kind: type[torch.Tensor]) -> None:
    if type(tensor._local_tensor) is not kind:
        tensor._local_tensor = tensor._local_tensor.as_subclass(kind)


def without_torch_function() -> contextlib.AbstractContextManager[object]:
    return torch._C.DisableTorchFunctionSubclass()


def without_storage(
    kind: type[Subclass],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    strides: Sequence[int] | None = None,
) -> Subclass:
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def map_instances(kind: type[Subclass], function: Callable[[Subclass], torch.Tensor], tree: PyTree) -> PyTree:
    return _pytree.tree_map_only(kind, function, tree)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """What `torch.compile` and `DistributedDataParallel` were given."""
    is_parallel = isinstance(model, torch.nn.parallel.DistributedDataParallel)
    inner = model._modules.get("module" if is_parallel else "_orig_mod")
    return model if inner is None else unwrapped(inner)


def current_device() -> int:
    """`torch.cuda.current_device()`, once CUDA has started."""
    return torch._C._cuda_getDevice()


def current_stream(device_index: int) -> int:
    """`torch.cuda.current_stream(device_index).cuda_stream`, many times sooner."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def empty_on_current_gpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """`torch.empty_strided` as Inductor's code calls it, past the dispatcher."""
    return torch._C._dynamo.guards._empty_strided_cuda(shape, strides, dtype)  # type: ignore[attr-defined]
