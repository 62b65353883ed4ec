"""What `fully_shard` has done to a module tree. torch's distributed packages are slow to import, so none is here."""

import sys
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor, nn

from torch_bridge.runtime import private

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: object) -> TypeGuard["DTensor"]:
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


def is_unit(module: nn.Module) -> TypeGuard["FSDPModule"]:
    """Whether `fully_shard` was called on this very module."""
    package = sys.modules.get("torch.distributed.fsdp")
    return package is not None and isinstance(module, package.FSDPModule)


def units_of(model: nn.Module) -> list["FSDPModule"]:
    return [each for each in model.modules() if is_unit(each)]


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward pass leaves some weights gathered."""
    for unit in units_of(model):
        unit.reshard()


def sharded_modules(model: nn.Module) -> dict[nn.Module, torch.dtype | None]:
    """The sharded modules, each with the `param_dtype` of its policy."""
    return private.gathered_dtypes(units_of(model))


def own_class(module: nn.Module) -> type:
    """`fully_shard` gives a unit a new class, whose last base is the old one."""
    return type(module).__bases__[-1] if is_unit(module) else type(module)


def set_own_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """A unit stays one."""
    if is_unit(module):
        unit = type(module)
        kind = type(f"FSDP{kind.__name__}", (*unit.__bases__[:-1], kind), {"__deepcopy__": vars(unit)["__deepcopy__"]})
    module.__class__ = kind


def compute_device(weight: Tensor) -> torch.device:
    """A shard may wait on the CPU."""
    return torch.device(weight.device_mesh.device_type) if is_sharded(weight) and not weight.is_meta else weight.device


def whole(tensor: "DTensor") -> Tensor:
    """Every rank must call it."""
    shards = tensor.detach().to(compute_device(tensor))
    assert is_sharded(shards)
    return shards.full_tensor()
