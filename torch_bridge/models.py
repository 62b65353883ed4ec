"""Converts a model's linear layers."""

import fnmatch
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

import jaxq
from torch_bridge import ops
from torch_bridge.layers import PackedWeight, QuantizedLinear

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
        format: The weights' format. They stay packed.
        act_format: Quantizes each layer's input too.
        skip: Modules to leave, with all that they hold: whole parts of a dotted name, or globs of them.
    """
    try:
        format, act_format = jaxq.get_format(format), None if act_format is None else jaxq.get_format(act_format)
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from error
    patterns = [skip] if isinstance(skip, str) else list(skip)
    layers = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if name
        and linear_weight(module) is not None
        and not any(fnmatch.fnmatchcase(f".{name}.", f"*.{each}.*") for each in patterns)
    }
    if not layers:
        raise RuntimeError(
            f"{type(model).__name__} holds no nn.Linear to quantize outside skip={patterns}; "
            "a lone layer needs an nn.Sequential"
        )

    packed: dict[object, PackedWeight] = {}  # By parameter, so that tied weights stay tied.
    replacements: dict[nn.Module, QuantizedLinear] = {}
    for name, layer in layers.items():
        weight, tie = linear_weight(layer), (id(layer.weight), type(layer))
        assert weight is not None
        if tie not in packed:
            try:
                packed[tie] = PackedWeight(ops.quantize(weight, format))
            except RuntimeError as error:
                raise RuntimeError(f"cannot quantize {name}.weight: {error}") from error
        replacements[layer] = QuantizedLinear(packed[tie], layer.bias, weight.dtype, act_format).train(layer.training)
    for name, layer in layers.items():
        model.set_submodule(name, replacements[layer])
    return model


def linear_weight(module: nn.Module) -> torch.Tensor | None:
    """The [out, in] weight of a layer that `quantize_model` can convert, else None."""
    kind = type(module)
    if kind is nn.Linear:
        return module.get_parameter("weight")
    is_conv1d = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")  # GPT-2's linear layer.
    return module.get_parameter("weight").T if is_conv1d else None
