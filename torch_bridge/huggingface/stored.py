"""Finds the modules of a transformers model that a checkpoint's quantized weights can stand in, packed."""

import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch import nn
from transformers import PreTrainedModel

import jaxq
from torch_bridge.huggingface.names import Names
from torch_bridge.nn import stacks
from torch_bridge.nn.linear import PackedWeight, is_conv1d
from torch_bridge.nn.packing import packed_experts, packed_linear
from torch_bridge.nn.survey import linear_weight
from torch_bridge.ops.experts import Stacked
from torch_bridge.runtime.devices import jax_device
from torch_bridge.runtime.transfer import to_torch

ACTIVATION_SCALES = (".input_scale", ".input_scale_ub", ".k_scale", ".v_scale", ".kv_scale")
PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_OF_EXPERTS = re.compile(r"(?P<experts>.*experts)\.(\d+\.\w+\.(weight|bias)|(gate_up|down)_proj(\.weight|_bias))")


class Source(NamedTuple):
    """A module's name in the files, and the entries that make it."""

    module: str
    entries: list[str]
    is_experts: bool = False


def sources_of(checkpoint: jaxq.Checkpoint, model: PreTrainedModel) -> dict[str, Source]:
    """By the model's names for the modules."""
    names = Names(model, model.state_dict())
    sources = dict(_linear_layers(checkpoint, model, names))
    taken = {source.module for source in sources.values()}
    layers: dict[str, list[str]] = {}
    for name in checkpoint:
        if (match := _OF_EXPERTS.fullmatch(name)) and name.rpartition(".")[0] not in taken:
            layers.setdefault(match["experts"], []).append(name)
    for stored, entries in layers.items():
        module = _experts_module(checkpoint, stored, names)
        if module and _fits(checkpoint, entries, model.get_submodule(module)):
            sources[module] = Source(stored, entries, is_experts=True)
    return sources


def unclaimed(checkpoint: jaxq.Checkpoint, sources: dict[str, Source]) -> list[str]:
    """The entries that transformers must load itself."""
    claimed = {name for source in sources.values() for name in source.entries}
    return [name for name in checkpoint if name not in claimed and not name.endswith(ACTIVATION_SCALES)]


def to_decode(checkpoint: jaxq.Checkpoint, model: PreTrainedModel, sources: dict[str, Source]) -> list[str]:
    """The quantized entries among those, of which the model has a use."""
    names = Names(model, model.state_dict())
    entries = (checkpoint.entries[each] for each in unclaimed(checkpoint, sources))
    return [
        each.name for each in entries if each.format and names.target(getattr(each, "dense_name", None) or each.name)
    ]


def read_layer(
    checkpoint: jaxq.Checkpoint,
    source: Source,
    model: PreTrainedModel,
    name: str,
    act_format: jaxq.Format | None,
    device: torch.device,
) -> nn.Module:
    """The replacement of the model's module of that name."""
    noted = (checkpoint.notes.act_formats.get(each.removesuffix(".weight")) for each in source.entries)
    act_format, module = act_format or next(filter(None, noted), None), model.get_submodule(name)
    with jax.default_device(jax_device(torch.device("cpu"))):
        if source.is_experts:
            experts = jaxq.load_experts(checkpoint, source.module, variant="swiglu", shared=False)
            dtype = module.get_parameter(stacks.DOWN).dtype
            return packed_experts(model, name, Stacked.from_jax(experts), act_format).to(device, dtype)
        q, input_scale = checkpoint[f"{source.module}.weight"], f"{source.module}.input_scale"
        assert isinstance(q, jaxq.QArray)
        fits = act_format and act_format.has_outer_scale and act_format.element == q.format.element
        act_scale = to_torch(jnp.asarray(checkpoint[input_scale])) if fits and input_scale in checkpoint else None
        packed = PackedWeight(to_torch(q).to(device))
        return packed_linear(module, packed, act_format, None if act_scale is None else act_scale.to(device))


def _linear_layers(checkpoint: jaxq.Checkpoint, model: PreTrainedModel, names: Names) -> Iterator[tuple[str, Source]]:
    layers = {}
    for name, entry in checkpoint.entries.items():
        target = names.target(name) if entry.format and name.endswith(".weight") else None
        if target and not target.is_converted and target.name.endswith(".weight"):
            module = target.name.removesuffix(".weight")
            if (weight := linear_weight(model.get_submodule(module))) is not None:
                layers[name] = module, weight.shape == entry.shape
    unnoted = [
        name
        for name, (module, _) in layers.items()
        if is_conv1d(model.get_submodule(module)) and name.removesuffix(".weight") not in checkpoint.notes.transposed
    ]
    as_held = () if _are_transposed(checkpoint, {name: layers[name][1] for name in unnoted}) else unnoted
    for name, (module, fits) in layers.items():
        if fits and name not in as_held:
            yield module, Source(name.removesuffix(".weight"), [name])


def _are_transposed(checkpoint: jaxq.Checkpoint, fits: dict[str, bool]) -> bool:
    """Whether `Conv1D` weights of which the config says nothing are [out, in]. Those that are not square tell."""
    telling = [each for name, each in fits.items() if len(set(checkpoint.entries[name].shape)) > 1]
    if fits and not telling:
        warnings.warn(f"{min(fits)} is square, and is taken to be [in, out], as transformers holds it", stacklevel=2)
    return bool(telling) and all(telling)


def _experts_module(checkpoint: jaxq.Checkpoint, stored: str, names: Names) -> str | None:
    parted = [name for name in checkpoint.notes.stacks if jaxq.plan.stack_of(name) == (stored, stacks.DOWN)]
    spellings = *parted, f"{stored}.{stacks.DOWN}", *(f"{stored}.0.{down}.weight" for *_, down in PROJECTIONS)
    targets = (target.name.rpartition(".") for target in map(names.target, spellings) if target)
    return next((module for module, _, stack in targets if stack == stacks.DOWN), None)


def _fits(checkpoint: jaxq.Checkpoint, names: list[str], module: nn.Module) -> bool:
    """Whether they are the module's weights, some quantized, with one format for each stack."""
    if not (stacking := stacks.stacking_of(module)):
        return False
    entries = [checkpoint.entries[name] for name in names]
    if not any(each.format for each in entries):
        return False
    count, _, inner, hidden = stacks.members_of(module.get_parameter(stacks.GATE_UP), stacks.GATE_UP, stacking).shape
    shapes: dict[str, list[tuple[int, ...]]] = {
        "gate_up_proj": [(count, 2 * inner, hidden)],
        "down_proj": [(count, hidden, inner), (hidden, inner)],
        "w2": [(hidden, inner)],
        **{name: [(inner, hidden)] for each in PROJECTIONS for name in each[:2]},
    }
    weights = [(each.name.split(".")[-2], each) for each in entries if each.name.endswith(".weight")]
    kinds = {(projection in ("down_proj", "w2"), each.format or each.dtype) for projection, each in weights}
    values = sum(torch.Size(each.shape).numel() for each in entries)
    return (
        all(each.shape in shapes.get(projection, ()) for projection, each in weights)
        and len(kinds) == 2
        and values == sum(each.numel() for each in module.parameters())
    )
