"""Puts new layers into a module tree."""

import functools
import logging
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from torch_bridge.nn import offloading, stacks
from torch_bridge.nn.packed_experts import PackedExperts
from torch_bridge.nn.training import TrainingLinear

Converter = Callable[[nn.Module], nn.Module]


def replace(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    """By their names."""
    for old, new in {model.get_submodule(name): new for name, new in layers.items()}.items():
        offloading.hand_over(old, new.train(old.training), has_same_parameters=isinstance(new, TrainingLinear))
    for name, new in layers.items():
        model.set_submodule(name, new)
        if isinstance(new, PackedExperts):
            accept_state(model, name, stacks.GATE_UP, unpacked)
    # In evaluation, torch's fused encoder would read the layers' weights and never call them.
    for parent in model.modules():
        if isinstance(parent, nn.TransformerEncoderLayer):
            parent.activation_relu_or_gelu = 0
        elif isinstance(parent, nn.TransformerEncoder):
            parent.use_nested_tensor = False


def accept_state(model: nn.Module, name: str, key: str, convert: Converter) -> None:
    """Lets a state load whole although another plan made it: if it has this key for a layer, that layer is converted.

    An earlier release converted routers, and left experts wide.
    """
    parent, _, child = name.rpartition(".")
    hook = functools.partial(follow_state, child=child, key=key, convert=convert)
    model.get_submodule(parent).register_load_state_dict_pre_hook(hook)


def follow_state(
    parent: nn.Module, state: dict[str, Tensor], prefix: str, *_: object, child: str, key: str, convert: Converter
) -> None:
    """Pickles name this hook."""
    layer = parent.get_submodule(child)
    if f"{prefix}{child}.{key}" in state and key not in layer.state_dict():
        logging.getLogger("jaxq").warning("%s%s now follows the state, which holds it as %r", prefix, child, key)
        replace(parent, {child: convert(layer)})


def unpacked(layer: nn.Module) -> nn.Module:
    """A `Converter`, to the layer that a packed one stands in for."""
    return layer.unpacked() if hasattr(type(layer), "unpacked") else layer  # type: ignore[operator]
