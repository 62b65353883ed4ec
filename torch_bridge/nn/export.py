"""A module tree's state as jaxq's tensors."""

import functools
from collections.abc import Iterator, Mapping

import jax
import numpy as np
import torch
from torch import Tensor, nn

import jaxq
from torch_bridge.nn import fsdp, offloading, stacks
from torch_bridge.nn.experts import Experts, Weight
from torch_bridge.nn.linear import PackedWeight, QuantizedLinear
from torch_bridge.nn.rotated import RotatedLinear
from torch_bridge.nn.training import TrainingLinear, rounded_as_by
from torch_bridge.nn.training_experts import TrainingExperts
from torch_bridge.ops.experts import Stacked
from torch_bridge.runtime.qtensor import QTensor
from torch_bridge.runtime.transfer import to_jax

Exported = jax.Array | jaxq.QArray | np.ndarray


def state_of(model: nn.Module) -> tuple[dict[str, Weight], jaxq.Notes]:
    """On the CPU, with each converted layer's weight as "<module>.weight", and each expert's matrices apart."""
    fsdp.reshard(model)
    sharded = fsdp.sharded_modules(model)
    tensors: dict[str, Weight] = model.state_dict()
    act_formats: dict[str, jaxq.Format | None] = {}
    transposed = []
    for name, layer in model.named_modules(remove_duplicate=False):
        prefix = f"{name}.".lstrip(".")
        if isinstance(layer, PackedWeight) and f"{prefix}codes" in tensors:
            raise RuntimeError(f"{name!r} is packed outside a linear layer, which no dialect holds; use the state_dict")
        if not (offloading.is_offloaded(layer) or isinstance(layer, _CONVERTED) or hasattr(layer, "was_conv1d")):
            continue
        with offloading.onloaded(layer):
            held = layer.state_dict(prefix=prefix)
            if not tensors.keys() >= held.keys():  # Its parent has seen to it.
                continue
            own = dict(_tensors_of(layer, prefix, sharded))
            if not own:  # Its children are offloaded on their own.
                own = held = {key: value for key, value in held.items() if "." not in key.removeprefix(prefix)}
            for key in held:
                del tensors[key]
            tensors |= {key: _whole(value).to("cpu") for key, value in own.items()}
        modules = [key.removesuffix("weight").rstrip(".") for key, value in own.items() if isinstance(value, QTensor)]
        act_formats |= dict.fromkeys(modules, _act_format(layer))
        if getattr(layer, "was_conv1d", False) or (isinstance(layer, TrainingLinear) and layer.is_transposed):
            transposed += modules
    declared = {module: format for module, format in act_formats.items() if format}
    tensors |= {key: fsdp.whole(value).cpu() for key, value in tensors.items() if fsdp.is_sharded(value)}
    return tensors, jaxq.Notes(declared, transposed, is_trained=True)


def in_jax(value: Weight) -> Exported:
    if isinstance(value, Tensor) and value.itemsize == 8:  # NumPy keeps 64-bit buffers as they are.
        return value.numpy(force=True)
    return to_jax(value.to("cpu"))


_CONVERTED = TrainingLinear, TrainingExperts, QuantizedLinear, RotatedLinear, Experts


def _whole(value: Weight) -> Weight:
    return fsdp.whole(value) if fsdp.is_sharded(value) else value


def _trained_weight(layer: TrainingLinear, sharded: Mapping[nn.Module, torch.dtype | None]) -> QTensor:
    if not fsdp.is_sharded(layer.weight):
        return layer.quantized_weight()
    weight = _as_gathered(layer, sharded, layer.weight)
    return rounded_as_by(layer, weight.T if layer.is_transposed else weight)


def _as_gathered(layer: nn.Module, sharded: Mapping[nn.Module, torch.dtype | None], parameter: Tensor) -> Tensor:
    """As the layer's forward pass has it."""
    if not fsdp.is_sharded(parameter):
        return parameter
    if layer not in sharded:
        raise RuntimeError("a layer is sharded from outside this module; export the one that fully_shard was given")
    return fsdp.whole(parameter).to(sharded[layer] or parameter.dtype)


def _tensors_of(
    layer: nn.Module, prefix: str, sharded: Mapping[nn.Module, torch.dtype | None]
) -> Iterator[tuple[str, Weight]]:
    """Nothing for a layer whose own state will do."""
    if isinstance(layer, Experts | TrainingExperts):
        whole = functools.partial(_as_gathered, layer, sharded)
        yield from _matrices(
            layer.stacked() if isinstance(layer, Experts) else layer.stacked(whole), prefix.rstrip(".")
        )
        return
    own: dict[str, Weight | None]
    if isinstance(layer, TrainingLinear):
        own = {"weight": _trained_weight(layer, sharded)}
    elif isinstance(layer, QuantizedLinear):
        input_scale = None if layer.act_scale is None else layer.act_scale.view(torch.float32)
        own = {"weight": layer.packed(), "input_scale": input_scale}
    elif isinstance(layer, RotatedLinear):
        own = layer.quantized_weight()._asdict() | {"norm_weight": layer.norm_weight}
    elif getattr(layer, "was_conv1d", False):
        own = {"weight": layer.get_parameter("weight").T}
    else:
        return
    own["bias"] = dict(layer.named_parameters(recurse=False)).get("bias")
    yield from ((prefix + name, value.detach()) for name, value in own.items() if value is not None)


def _matrices(layer: Stacked, name: str, *, is_shared: bool = False) -> Iterator[tuple[str, Weight]]:
    """Under the names that `jaxq.load_experts` reads."""
    parts = {"weight": (layer.gate_up, layer.down), "bias": (layer.gate_up_bias, layer.down_bias)}
    for expert in range(layer.down.shape[0]):
        for kind, pair in parts.items():
            for stack, values in zip(stacks.STACKS, pair, strict=True):
                for member, module in enumerate(
                    () if values is None else jaxq.plan.expert_matrices(name, stack, expert)
                ):
                    module = f"{name}.{module.rpartition('.')[2]}" if is_shared else module
                    yield f"{module}.{kind}", _at(values, (expert, member) if stack == stacks.GATE_UP else (expert,))
    if layer.shared is not None:
        yield from _matrices(layer.shared, "".join(name.rpartition(".")[:2]) + "shared_experts", is_shared=True)


def _at(stack: Weight, index: tuple[int, ...]) -> Weight:
    """A scale may serve several members, along an axis that it lacks or that has length one."""

    def part(values: Tensor) -> Tensor:
        return values.detach()[tuple(min(each, size - 1) for each, size in zip(index, values.shape, strict=False))]

    return jax.tree.map(part, stack)


def _act_format(layer: nn.Module) -> jaxq.Format | None:
    if isinstance(layer, TrainingLinear | TrainingExperts):
        return layer.recipe.activation
    if isinstance(layer, Experts):
        return layer.variant.act_format
    return layer.act_format if isinstance(layer, QuantizedLinear) else None
