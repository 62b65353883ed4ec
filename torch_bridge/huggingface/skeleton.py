"""Builds a checkpoint's model without its weights."""

import copy
from collections.abc import Iterator

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

import jaxq
from torch_bridge.huggingface.names import Names


def config_of(checkpoint: jaxq.Checkpoint) -> PreTrainedConfig:
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise jaxq.CheckpointError(
            f"{checkpoint.folder / 'config.json'} is missing, or its model_type, {model_type!r}, "
            "is not one that transformers "
            f"{transformers.__version__} has. Code that comes with a checkpoint is never run"
        )
    try:
        fields = PreTrainedConfig._decode_special_floats(checkpoint.model_config)  # JSON has no infinity.
        return transformers.CONFIG_MAPPING[model_type].from_dict(fields)
    except Exception as error:  # Its validators' errors share no base.
        raise jaxq.CheckpointError(
            f"{checkpoint.folder / 'config.json'} is not a valid {model_type} config: {error}"
        ) from error


def skeleton(model_class: type, config: PreTrainedConfig) -> PreTrainedModel:
    """`model_class` may be an auto class."""
    config = copy.deepcopy(config)
    with torch.device("meta"):
        if not issubclass(model_class, PreTrainedModel):
            return model_class.from_config(config, trust_remote_code=False)  # type: ignore[attr-defined]
        is_text_part = not isinstance(config, getattr(model_class, "config_class", None) or object)
        return model_class(config.get_text_config() if is_text_part else config)


def declared_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The first of the config's `architectures` that transformers has."""
    classes = (getattr(transformers, str(name), None) for name in config.architectures or ())
    return next((each for each in classes if isinstance(each, type) and issubclass(each, PreTrainedModel)), None)


def default_skeleton(checkpoint: jaxq.Checkpoint, config: PreTrainedConfig) -> PreTrainedModel:
    """A causal language model where the files make one, and otherwise the class that the config names."""
    *others, last = _candidates(config)
    for model_class in others:
        if _has_heads(checkpoint, model := skeleton(model_class, config)):
            return model
    return skeleton(last, config)


def _candidates(config: PreTrainedConfig) -> Iterator[type]:
    declared = declared_class(config)
    is_bare = declared is not None and declared.__name__.endswith("Model") and not declared.can_generate()
    has_another_task = declared is not None and not is_bare and not declared.can_generate()
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not (config.is_encoder_decoder or has_another_task):
        yield transformers.AutoModelForCausalLM
        if declared is None:
            return
    yield declared or transformers.AutoModel


def _has_heads(checkpoint: jaxq.Checkpoint, model: PreTrainedModel) -> bool:
    """Whether the files have what the model adds to its base model."""
    names = Names(model, state := model.state_dict())
    found = {target.name for target in map(names.target, checkpoint) if target} | model.all_tied_weights_keys.keys()
    return all(name in found or name.startswith(f"{model.base_model_prefix}.") for name in state)
