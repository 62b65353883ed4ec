"""A packed transformers model's state, under the names of its published files."""

import dataclasses
import logging
import re
import warnings
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

import jaxq
from torch_bridge import ops
from torch_bridge.huggingface.names import Names, as_published, on_meta, stop_reverting
from torch_bridge.huggingface.stored import PROJECTIONS
from torch_bridge.nn import offloading, stacks
from torch_bridge.nn.experts import Weight
from torch_bridge.nn.export import in_jax, state_of
from torch_bridge.nn.packed_experts import PackedExperts
from torch_bridge.nn.training_experts import TrainingExperts
from torch_bridge.runtime.dtypes import to_torch_dtype
from torch_bridge.runtime.qtensor import QTensor

_Converted = PackedExperts | TrainingExperts


def prepare_to_save(model: PreTrainedModel) -> dict[str, Tensor]:
    """The tensors of a compressed-tensors checkpoint. The model's config gets its `quantization_config`."""
    tensors, notes = state_of(model)
    for head, source in model.all_tied_weights_keys.items():
        if _are_one(tensors.get(head), tensors.get(source)):
            del tensors[head]
    published = _Published(model, tensors, notes)
    kept = {name: experts for name, experts in _experts_of(model) if all(map(_can_save, experts.stacked()[:2]))}
    modules, stacked = published.experts(kept)
    for name, value in tensors.items():
        if isinstance(value, QTensor) and _can_save(value) and (stored := published.renamed.get(name)):
            modules[name.removesuffix(".weight")] = stored.removesuffix(".weight")

    packed = {name: value for name, value in tensors.items() if name.rpartition(".")[0] in modules}
    wide = _decoded(model, {name: value for name, value in tensors.items() if name not in packed}, notes)
    packed, notes = _renamed(packed, dataclasses.replace(notes, stacks=stacked), modules)
    aliases = {
        stored.removesuffix(".weight"): (name.removesuffix(".weight"),) for name, stored in published.renamed.items()
    }
    notes = dataclasses.replace(
        notes,
        loads_packed=True,
        wide=_tied_heads(model),
        aliases={module: names for module, names in aliases.items() if names != (module,)},
    )
    files = {name: in_jax(value) for name, value in (as_published(model, wide) | packed).items()}
    arrays, settings = jaxq.encode(notes.on(files), config=model.config.to_dict() | {"quantization_config": None})
    vars(model.config).pop("quantization_config", None)
    if settings:
        model.config.quantization_config = settings
        if objection := settings["jaxq"].get("transformers_objection"):
            logging.getLogger("jaxq").warning(
                "import torch_bridge to load this: transformers' own reader %s", objection
            )
    stop_reverting(model)
    return {name: _copied(array) for name, array in arrays.items()}


def with_stored_experts(
    model: PreTrainedModel, tensors: dict[str, Weight], notes: jaxq.Notes
) -> tuple[dict[str, Weight], jaxq.Notes]:
    """With the experts' matrices under their published names, by which alone transformers stacks them."""
    experts = dict(_experts_of(model))
    modules, stacked = _Published(model, tensors, notes).experts(experts) if experts else ({}, {})
    return _renamed(tensors, dataclasses.replace(notes, stacks=stacked, wide=_tied_heads(model)), modules)


class _Published:
    """The tensors that an unquantized checkpoint of the model has.

    Attributes:
        renamed: The name there of each of the model's that only changes its name.
    """

    def __init__(self, model: PreTrainedModel, tensors: Mapping[str, Weight], notes: jaxq.Notes) -> None:
        shapes = {name: value.shape for name, value in tensors.items()}
        shapes |= {f"{module}.weight": shapes[f"{module}.weight"][::-1] for module in notes.transposed}
        for name, experts in _experts_of(model):
            shapes = {key: shape for key, shape in shapes.items() if not key.startswith(f"{name}.")}
            shapes |= {f"{name}.{own}": each.shape for own, each in experts.source.named_parameters()}
        state = {name: on_meta(shape) for name, shape in shapes.items()}
        names, self._stored = Names(model, state), as_published(model, state)
        self._sources: dict[str, list[str]] = {}
        self.renamed: dict[str, str] = {}
        for stored in self._stored:
            if target := names.target(stored):
                self._sources.setdefault(target.name, []).append(stored)
                self.renamed |= {} if target.is_converted else {target.name: stored}

    def experts(self, layers: Mapping[str, _Converted]) -> tuple[dict[str, str], dict[str, jaxq.plan.Stacking]]:
        """The published name of each matrix's module, and the stacks that published files do not part."""
        modules: dict[str, str] = {}
        stacked: dict[str, jaxq.plan.Stacking] = {}
        for name, experts in layers.items():
            count = len(experts.source.get_parameter(stacks.DOWN))
            stored, projections = self._numbered(name, count) or (None, PROJECTIONS[0])
            if stored is None:
                own = dict(self._stack(f"{name}.{each}", experts) for each in stacks.STACKS)
                stacked |= own
                stored = (jaxq.plan.stack_of(min(own)) or (name,))[0]
            for expert in range(count):
                pairs = zip(PROJECTIONS[0], projections, strict=True)
                modules |= {f"{name}.{expert}.{usual}": f"{stored}.{expert}.{each}" for usual, each in pairs}
        return modules, stacked

    def _numbered(self, name: str, count: int) -> tuple[str, tuple[str, str, str]] | None:
        sources = self._sources.get(f"{name}.{stacks.DOWN}", [])
        match = re.fullmatch(r"(.*)\.\d+\.(\w+)\.weight", sources[0]) if len(sources) == count else None
        return next(((match[1], each) for each in PROJECTIONS if match and match[2] == each[2]), None)

    def _stack(self, name: str, experts: _Converted) -> tuple[str, jaxq.plan.Stacking]:
        stacking, sources = stacks.stacking_of(experts.source), self._sources.get(name, [])
        assert stacking
        # One that is transposed on its way in is also taken as the model holds it.
        return sources[0] if len(sources) == 1 and jaxq.plan.stack_of(sources[0]) else name, stacking


def _tied_heads(model: PreTrainedModel) -> list[str]:
    return [head.removesuffix(".weight") for head in model.all_tied_weights_keys if head.endswith(".weight")]


def _experts_of(model: PreTrainedModel) -> Iterator[tuple[str, _Converted]]:
    return ((name, each) for name, each in model.named_modules() if isinstance(each, _Converted))


def _renamed(
    tensors: Mapping[str, Weight], notes: jaxq.Notes, modules: Mapping[str, str]
) -> tuple[dict[str, Weight], jaxq.Notes]:
    parts = ((name.rpartition("."), value) for name, value in tensors.items())
    renamed = {modules.get(module, module) + dot + own: value for (module, dot, own), value in parts}
    act_formats = {modules.get(module, module): format for module, format in notes.act_formats.items()}
    transposed = [modules.get(module, module) for module in notes.transposed]
    return renamed, dataclasses.replace(notes, act_formats=act_formats, transposed=transposed)


def _decoded(model: PreTrainedModel, tensors: Mapping[str, Weight], notes: jaxq.Notes) -> dict[str, Tensor]:
    """As an unquantized model holds them."""
    if packed := [name for name, value in tensors.items() if isinstance(value, QTensor)]:
        warnings.warn(
            f"no standard checkpoint holds {len(packed)} weight(s), such as {packed[0]}, packed in their format and "
            "shape, so their rounded values are saved wide",
            stacklevel=5,
        )
    state = dict(tensors)
    for name, experts in _experts_of(model):
        if f"{name}.0.down_proj.weight" in state:
            state = {key: each for key, each in state.items() if not key.startswith(f"{name}.")}
            with offloading.onloaded(experts):
                state |= experts.decoded().state_dict(prefix=f"{name}.")
    wide = {
        name: each if isinstance(each, Tensor) else ops.dequantize(each, model.dtype) for name, each in state.items()
    }
    return wide | {name: wide[name].T for module in notes.transposed if (name := f"{module}.weight") in wide}


def _can_save(weight: Weight) -> bool:
    return isinstance(weight, Tensor) or jaxq.can_save(weight.format, weight.shape[-2:])


def _are_one(first: Weight | None, second: Weight | None) -> bool:
    return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second)


def _copied(array: np.ndarray) -> Tensor:
    """So that no two share memory, which `save_pretrained` would take for a tie."""
    if array.dtype.kind in "biuc" or array.itemsize == 8:
        return torch.from_numpy(array.copy())
    return torch.from_numpy(array.copy().view(f"u{array.itemsize}")).view(to_torch_dtype(array.dtype))
