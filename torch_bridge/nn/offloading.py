"""accelerate's hooks, which bring a layer's inputs and weights to the device on which it runs."""

import contextlib
import types

import torch
from torch import nn

_HOOK = "_hf_hook"
ATTRIBUTES = (_HOOK, "_old_forward", "forward")


def is_offloaded(layer: nn.Module) -> bool:
    return getattr(vars(layer).get(_HOOK), "offload", False)


def execution_device(layer: nn.Module) -> torch.device | str | int | None:
    return getattr(vars(layer).get(_HOOK), "execution_device", None)


def rebind(layer: nn.Module) -> None:
    """After the layer's class has changed, since a hook calls the `forward` that it found."""
    if _HOOK in vars(layer):
        vars(layer)["_old_forward"] = types.MethodType(type(layer).forward, layer)


def onloaded(layer: nn.Module) -> contextlib.AbstractContextManager[object]:
    """Within it, an offloaded layer has its weights."""
    if not is_offloaded(layer):
        return contextlib.nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(layer)


def hand_over(old: nn.Module, new: nn.Module, *, has_same_parameters: bool) -> None:
    """Gives a layer the hook of the one that it replaces. New weights are offloaded to the CPU."""
    if (hook := vars(old).get(_HOOK)) is None:
        return
    from accelerate import hooks

    if is_offloaded(old) and has_same_parameters:
        hook = hooks.AlignDevicesHook(
            hook.execution_device, True, hook.io_same_device, hook.weights_map, tied_params_map=hook.tied_params_map
        )
    elif is_offloaded(old):
        hook = hooks.AlignDevicesHook(
            hook.execution_device, True, hook.io_same_device, offload_buffers=True, place_submodules=True
        )
    hooks.add_hook_to_module(new, hook)
