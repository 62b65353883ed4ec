"""jaxq as one of transformers' quantizers.

Layers are replaced only after transformers has loaded, initialized, tied and dispatched the model, since a model's own
code may look at any weight until then.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers.quantizers.auto import AutoHfQuantizer, register_quantizer
from transformers.quantizers.base import HfQuantizer

import jaxq
from torch_bridge.huggingface.config import METHOD, JaxqConfig
from torch_bridge.nn import offloading, replacement
from torch_bridge.nn.packing import Packer
from torch_bridge.nn.survey import weights_of
from torch_bridge.runtime.program import as_runtime_errors
from torch_bridge.runtime.typing import PyTree

if TYPE_CHECKING:  # This file is imported while transformers is still importing its models' base.
    from transformers import PreTrainedModel

_RESERVED = "jaxq_reserved"


class _Quantizing:
    """Loading of wide weights. It is also the conversion op to which transformers hands each."""

    def __init__(self, model: "PreTrainedModel", config: JaxqConfig) -> None:
        assert config.format is not None
        with as_runtime_errors():
            self._plan = jaxq.plan.make_plan(weights_of(model), config.format, skip=config.skip)
        if not self._plan.formats:
            raise RuntimeError(f"nothing in {type(model).__name__} would be quantized:\n{self._plan}")
        self._packer, self._act_format = Packer(self._plan), config.act_format

    def takes(self, name: str) -> bool:
        return name in self._packer.formats

    def bytes_of(self, name: str) -> int | None:
        return self._plan[name].nbytes if self.takes(name) else None

    def convert(self, tensors: dict[str, PyTree], **_: object) -> dict[str, Tensor]:
        """Leaves a weight that takes no memory."""
        results = {name: value[0] if isinstance(value, list) else value for name, value in tensors.items()}
        for name in filter(self.takes, results):
            values, shape = results[name], self._plan[name].weight.shape
            if values.shape != shape:
                raise RuntimeError(f"{name} has shape {tuple(values.shape)}, but the config needs {shape}")
            self._packer.add(name, values)
            results[name] = values.new_zeros(()).expand(shape)
        return results

    def layers(self, model: "PreTrainedModel") -> dict[str, nn.Module]:
        self._packer.add_model(model)  # What no file had, such as a tied head.
        return self._packer.layers(model, self._act_format)


class _Reading:
    """Loading of quantized weights. They are hidden from transformers, so that it reads only the others."""

    def __init__(self, model: "PreTrainedModel", config: JaxqConfig, checkpoint: jaxq.Checkpoint) -> None:
        from torch_bridge.huggingface import stored

        self._checkpoint, self._act_format = checkpoint, config.act_format
        self._sources = stored.sources_of(checkpoint, model)
        decoded = stored.to_decode(checkpoint, model, self._sources)
        if decoded and config.checkpoint is None:
            raise jaxq.CheckpointError(
                f"{checkpoint.folder}: {decoded[0]!r} fits no layer that stays packed; "
                "torch_bridge.load_model decodes it"
            )
        if smoothing := [name for name in checkpoint if name.endswith(".pre_quant_scale")]:
            raise jaxq.CheckpointError(
                f"{checkpoint.folder}: {min(smoothing)!r} rescales a layer's input, "
                f"which a {type(model).__name__} does not do"
            )
        tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
        self._hidden: dict[str, dict[str, Tensor]] = {}
        for name, source in self._sources.items():
            module = model.get_submodule(name)
            own = [each for each, _ in module.named_parameters() if source.is_experts or each == "weight"]
            self._hidden[name] = {each: getattr(module, each).data for each in own if f"{name}.{each}" not in tied}
            _set_all(module, self._hidden[name])
            # It has the weights' size in a device map, and so learns their device.
            module.register_buffer(_RESERVED, torch.empty(1, dtype=torch.uint8), persistent=False)
        parts = (
            part.name
            for each in self._sources.values()
            for name in each.entries
            for part in checkpoint.entries[name].parts
        )
        ends = {name.rpartition(".")[2] for name in parts} - {"weight", "bias"} | {"input_global_scale"}
        modules = {*self._sources, *(each.module for each in self._sources.values() if each.is_experts)}
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *(rf"(^|\.){re.escape(each)}\." for each in modules),
            *(rf"{re.escape(each)}$" for each in (*ends, *stored.ACTIVATION_SCALES)),
            r"experts\.\d+\.",
        }

    def takes(self, name: str) -> bool:
        return False

    def bytes_of(self, name: str) -> int | None:
        module, _, own = name.rpartition(".")
        entries = self._sources[module].entries if own == _RESERVED else ()
        return sum(self._checkpoint.entries[each].nbytes for each in entries) or None

    def layers(self, model: "PreTrainedModel") -> dict[str, nn.Module]:
        from torch_bridge.huggingface import stored

        layers = {}
        for name, source in self._sources.items():
            module = model.get_submodule(name)
            device = torch.device("cpu") if offloading.is_offloaded(module) else module.get_buffer(_RESERVED).device
            with offloading.onloaded(module), _shown(module, self._hidden[name]):
                layers[name] = stored.read_layer(self._checkpoint, source, model, name, self._act_format, device)
            if not source.is_experts:  # An earlier release decoded some of these.
                replacement.accept_state(model, name, "weight", replacement.unpacked)
        return layers


@register_quantizer(METHOD)
class JaxqQuantizer(HfQuantizer):
    quantization_config: JaxqConfig
    _loading: _Quantizing | _Reading

    def __init__(self, quantization_config: JaxqConfig, **_: object) -> None:
        super().__init__(quantization_config, pre_quantized=False)  # transformers never sees a quantized tensor.

    def preprocess_model(
        self,
        model: "PreTrainedModel",
        dtype: torch.dtype | None = None,
        checkpoint_files: list[str] | None = None,
        **_: object,
    ) -> None:
        config = self.quantization_config
        checkpoint = _quantized_checkpoint(checkpoint_files, config) if config.checkpoint is None else config.checkpoint
        self._loading = _Quantizing(model, config) if checkpoint is None else _Reading(model, config, checkpoint)

    def param_needs_quantization(self, model: "PreTrainedModel", param_name: str, **_: object) -> bool:
        return self._loading.takes(param_name)

    def param_element_size(self, model: "PreTrainedModel", param_name: str, param: Tensor) -> float:
        nbytes = self._loading.bytes_of(param_name)
        return param.element_size() if nbytes is None else nbytes / param.numel()

    def get_quantize_ops(self) -> _Quantizing | _Reading:
        return self._loading

    def postprocess_model(self, model: "PreTrainedModel", **_: object) -> "PreTrainedModel":
        """The result is what `quantize_model` gives. Marked as quantized, it could be neither cast nor trained."""
        replacement.replace(model, self._loading.layers(model))
        for config in (model.config, model.config.get_text_config()):
            vars(config).pop("quantization_config", None)
        adopt(model)
        return model

    def get_state_dict_and_metadata(self, model: "PreTrainedModel") -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        from torch_bridge.huggingface.saving import prepare_to_save

        saves_adapters = getattr(model, "_hf_peft_config_loaded", False)
        return None if saves_adapters else prepare_to_save(model), {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def adopt(model: nn.Module) -> None:
    """Has a transformers model with packed layers saved by jaxq."""
    vars(model)["hf_quantizer"] = JaxqQuantizer(JaxqConfig())


def _quantized_checkpoint(files: list[str] | None, config: JaxqConfig) -> jaxq.Checkpoint | None:
    checkpoint = None
    if files and files[0].endswith(".safetensors"):
        # transformers reads more kinds of unquantized folder than jaxq does.
        with contextlib.suppress(*([jaxq.CheckpointError] if config.format else [])):
            checkpoint = jaxq.load(files[0] if len(files) == 1 else Path(files[0]).parent)
    if (checkpoint is not None and bool(checkpoint.formats)) == (config.format is None):
        return checkpoint if config.format is None else None
    raise RuntimeError(
        _QUANTIZED_ALREADY if config.format else "the checkpoint is not quantized; give JaxqConfig a format"
    )


def _set_all(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    """As parameters or as plain attributes, whichever they are."""
    for name, tensor in tensors.items():
        delattr(module, name)
        setattr(module, name, tensor)


@contextlib.contextmanager
def _shown(module: nn.Module, hidden: dict[str, Tensor]) -> Iterator[None]:
    _set_all(module, {name: nn.Parameter(each) for name, each in hidden.items()})
    delattr(module, _RESERVED)
    yield
    _set_all(module, hidden)


_QUANTIZED_ALREADY = "the checkpoint is quantized already; leave JaxqConfig's format out, or use `jaxq convert`"
_merge_as_transformers_does = AutoHfQuantizer.merge_quantization_configs


def _merge_configs(stored: PyTree, given: PyTree) -> PyTree:
    """transformers lets a checkpoint's config pick the quantizer, and has no hook by which another could read it."""
    notes = stored.get(METHOD, {}) if isinstance(stored, dict) else {}
    if isinstance(given, JaxqConfig):
        if given.format is not None:
            raise RuntimeError(_QUANTIZED_ALREADY)
        return given
    if given is None and notes.get("loads_packed"):
        return JaxqConfig()
    if objection := notes.get("transformers_objection"):
        raise RuntimeError(f"transformers' own reader {objection}; leave quantization_config out")
    return _merge_as_transformers_does(stored, given)


AutoHfQuantizer.merge_quantization_configs = staticmethod(_merge_configs)
