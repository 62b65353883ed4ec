"""Converts a model's linear layers."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import jax
import numpy as np
import torch
from torch import nn

import jaxq
from torch_bridge import ops
from torch_bridge.nn.linear import PackedWeight, QuantizedLinear
from torch_bridge.nn.rotated import RotatedLinear
from torch_bridge.nn.training import TrainingLinear, advanced
from torch_bridge.runtime import private
from torch_bridge.runtime.program import as_runtime_errors
from torch_bridge.runtime.qtensor import QTensor
from torch_bridge.runtime.transfer import to_jax
from torch_bridge.runtime.typing import PyTree

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: str | jaxq.Format,
    *,
    act_format: str | jaxq.Format | None = None,
    skip: Iterable[str] = ("lm_head",),
) -> Model:
    """Replaces linear layers with `QuantizedLinear`s, in place, and returns the model. On an error nothing changes.

    Args:
        model: Its `nn.Linear`s and transformers `Conv1D`s are converted. Subclasses, which may do more, are not.
            A layer that was trained in this format keeps the weight that it was trained with.
        format: The weights' format. They stay packed.
        act_format: Quantizes each layer's input too.
        skip: Modules to leave, with all that they hold: whole parts of a dotted name, or globs of them.
    """
    with as_runtime_errors():
        format, act_format = jaxq.get_format(format), None if act_format is None else jaxq.get_format(act_format)
    layers = _layers(model, skip)
    packed: dict[object, PackedWeight] = {}  # By parameter, so that tied weights stay tied.
    replacements: dict[nn.Module, QuantizedLinear] = {}
    for name, layer in layers.items():
        weight, tie = linear_weight(layer), (id(layer.weight), type(layer))
        assert weight is not None
        if tie not in packed:
            with _naming(name):
                packed[tie] = PackedWeight(_quantized(layer, weight, format))
        replacements[layer] = QuantizedLinear(packed[tie], layer.bias, weight.dtype, act_format)
    _replace(model, layers, replacements)
    return model


def rotate_model(model: Model, *, seed: int = 0, skip: Iterable[str] = ("lm_head",)) -> Model:
    """`quantize_model` for `RotatedLinear`s. The model's norms stay, and tied layers each hold their own codes."""
    layers = _layers(model, skip)
    replacements: dict[nn.Module, RotatedLinear] = {}
    for name, layer in layers.items():
        weight = linear_weight(layer)
        assert weight is not None
        with _naming(name):
            replacements[layer] = RotatedLinear(weight, layer.bias, seed=seed)
    _replace(model, layers, replacements)
    return model


def train_model(model: Model, recipe: str | jaxq.training.Recipe, *, skip: Iterable[str] = ("lm_head",)) -> Model:
    """Replaces linear layers with `TrainingLinear`s, in place, and returns the model. Its parameters stay the same.

    `skip` is `quantize_model`'s. With a recipe that has a history, call `advance` after each update.
    """
    with as_runtime_errors():
        recipe = jaxq.training.get_recipe(recipe)
    layers = _layers(model, skip)
    replacements = {
        layer: TrainingLinear(layer.weight, layer.bias, recipe, linear_weight(layer) is not layer.weight)
        for layer in layers.values()
    }
    _replace(model, layers, replacements)
    if recipe.history:  # The first rank's amaxes must not overwrite the others' in the middle of a step.
        private.spare_from_broadcasts(model, [f"{name}.scaling" for name in layers])
    return model


def advance(model: nn.Module) -> None:
    """Ends a step of delayed scaling. With any other recipe it does nothing.

    Given a `DistributedDataParallel`, on every rank, it first shares their amaxes, in one all-reduce.
    """
    states = [each.scaling for each in model.modules() if isinstance(each, TrainingLinear) and each.scaling is not None]
    groups = [each.process_group for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel)]
    if states and groups:
        amaxes = torch.cat([state.flatten() for state in states])  # As bits, which are in the order of their values.
        torch.distributed.all_reduce(amaxes, torch.distributed.ReduceOp.MAX, groups[0])
        for state, shared in zip(states, amaxes.split([each.numel() for each in states]), strict=True):
            state.copy_(shared.view_as(state))
    for state in states:
        state.copy_(advanced(state))


def export(model: nn.Module) -> dict[str, jax.Array | jaxq.QArray | np.ndarray]:
    """A model's state for `jaxq.save`, on the CPU. A converted layer's weight is rounded, and [out, in].

    A `RotatedLinear` has the fields of its `RotatedArray` instead.
    """
    tensors: dict[str, PyTree] = (model := private.unwrapped(model)).state_dict()
    for name, layer in model.named_modules(remove_duplicate=False):
        prefix = f"{name}.".lstrip(".")
        if isinstance(layer, TrainingLinear):
            tensors[f"{prefix}weight"] = layer.quantized_weight()
            tensors.pop(f"{prefix}scaling", None)
        elif isinstance(layer, QuantizedLinear):
            for key in layer.packed.state_dict(prefix=f"{prefix}packed."):
                del tensors[key]
            tensors[f"{prefix}weight"] = layer.packed()
            if layer.act_scale is not None:
                tensors[f"{prefix}input_scale"] = tensors.pop(f"{prefix}act_scale").view(torch.float32)
        elif isinstance(layer, RotatedLinear):
            tensors |= {prefix + field: part for field, part in layer.quantized_weight()._asdict().items()}
        elif isinstance(layer, PackedWeight) and f"{prefix}codes" in tensors:
            raise RuntimeError(f"{name!r} is packed outside a linear layer, which no dialect holds; use the state_dict")
    # NumPy keeps 64-bit buffers as they are.
    return {
        name: value.numpy(force=True)
        if isinstance(value, torch.Tensor) and value.itemsize == 8
        else to_jax(value.to("cpu"))
        for name, value in tensors.items()
    }


def linear_weight(module: nn.Module) -> torch.Tensor | None:
    """The [out, in] weight of a layer that `quantize_model` can convert, else None."""
    kind = type(module)
    if isinstance(module, TrainingLinear):
        return module.matrix()
    if "weight" not in dict(module.named_parameters(recurse=False)):  # A hook, such as spectral_norm's, computes it.
        return None
    if kind is nn.Linear:
        return module.get_parameter("weight")
    is_conv1d = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")  # GPT-2's linear layer.
    return module.get_parameter("weight").T if is_conv1d else None


def _layers(model: nn.Module, skip: Iterable[str]) -> dict[str, PyTree]:
    patterns = [skip] if isinstance(skip, str) else list(skip)
    layers = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if name and linear_weight(module) is not None and not jaxq.is_skipped(name, patterns)
    }
    if not layers:
        raise RuntimeError(
            f"{type(model).__name__} holds no nn.Linear to convert outside skip={patterns}; "
            "a lone layer needs an nn.Sequential, and a packed one cannot be converted again"
        )
    return layers


@contextlib.contextmanager
def _naming(layer: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(f"cannot quantize {layer}.weight: {error}") from error


def _replace(model: nn.Module, layers: dict[str, nn.Module], replacements: Mapping[nn.Module, nn.Module]) -> None:
    for name, layer in layers.items():
        model.set_submodule(name, replacements[layer].train(layer.training))
    # In evaluation, torch's fused encoder would read the layers' weights and never call them.
    for parent in model.modules():
        if isinstance(parent, nn.TransformerEncoderLayer):
            parent.activation_relu_or_gelu = 0
        elif isinstance(parent, nn.TransformerEncoder):
            parent.use_nested_tensor = False


def _quantized(layer: nn.Module, weight: torch.Tensor, format: jaxq.Format) -> QTensor:
    if isinstance(layer, TrainingLinear) and layer.recipe.weight == format:
        return layer.quantized_weight()
    return ops.quantize(weight, format)
