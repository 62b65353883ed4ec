"""transformers renames, stacks and rearranges a file's tensors as it loads them. This asks it how."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping

from torch_bridge.nn.packed_experts import PackedExperts


class Target(NamedTuple):
    """A model's name for a file's tensor, and whether the values change places on the way."""

    name: str
    is_converted: bool


class Names:
    """`state` has the keys of the model's unquantized state dict."""

    def __init__(self, model: PreTrainedModel, state: Mapping[str, object]) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]
        self._prefix, self._state = model.base_model_prefix, dict(state)

    def target(self, stored: str) -> Target | None:
        for transforms in ((self._renamings, self._converters), ([], [])):
            name, pattern = core_model_loading.rename_source_key(stored, *transforms, self._prefix, self._state)
            if name in self._state:
                return Target(name, pattern is not None)
        return None


def as_published(model: PreTrainedModel, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under the names, and in the layout, of the architecture's published files."""
    # Not by the conversions that loading recorded, since it never saw the packed weights.
    recorded, model._weight_conversions = getattr(model, "_weight_conversions", None), None
    # A conversion may ask the model for a stack's shape.
    packed = {name: each for name, each in model.named_modules() if isinstance(each, PackedExperts)}
    try:
        for name, experts in packed.items():
            model.set_submodule(name, experts.source)
        return core_model_loading.revert_weight_conversion(model, dict(state))
    finally:
        model._weight_conversions = recorded
        for name, experts in packed.items():
            model.set_submodule(name, experts)


def stop_reverting(model: PreTrainedModel) -> None:
    """`save_pretrained` then writes the names that it is given."""
    model._weight_conversions = []


def on_meta(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, device="meta")
