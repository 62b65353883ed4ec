"""`load_model`."""

import os
import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import torch
from torch import nn

import jaxq
from torch_bridge.nn.experts import Experts
from torch_bridge.nn.linear import PackedWeight, QuantizedLinear
from torch_bridge.runtime.devices import jax_device
from torch_bridge.runtime.dtypes import to_jax_dtype, to_torch_dtype
from torch_bridge.runtime.transfer import to_torch
from torch_bridge.runtime.typing import PyTree

if TYPE_CHECKING:
    import transformers

_ACTIVATION_SCALES = (".input_scale", ".input_scale_ub", ".k_scale", ".v_scale", ".kv_scale")
_GPT_OSS_STACKS = ("gate_up_proj", "down_proj")


def load_model(
    path_or_hub_id: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    act_format: str | jaxq.Format | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
) -> "transformers.PreTrainedModel":
    """A transformers causal language model, whose quantized linear layers, and gpt-oss's experts, stay packed.

    It runs no remote code.

    Args:
        path_or_hub_id: As for `jaxq.load`.
        dtype: That of everything else; by default the config's, or else the file's.
        device: Where the model ends up.
        act_format: Quantizes the packed layers' inputs too. "fp8" with FP8 weights, and "nvfp4" with NVFP4 weights,
            use the checkpoint's static scales where it has them.
        revision: As for `jaxq.load`.
        token: Likewise.
    """
    try:
        import transformers  # Optional, and slow to import.
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"load_model needs {error.name}; install jaxq with its `models` extra", name=error.name
        ) from error

    act_format = None if act_format is None else jaxq.get_format(act_format)
    with jax.default_device(jax_device(torch.device("cpu"))):
        checkpoint = jaxq.load(path_or_hub_id, revision=revision, token=token)
        config = _config(checkpoint)
        dtype = dtype or config.dtype or _stored_dtype(checkpoint)
        with torch.device("meta"):
            skeleton = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        experts = _packed_experts(checkpoint, skeleton)
        stacks = {f"{module}.{name}.weight" for module in experts for name in _GPT_OSS_STACKS}
        layers = _packed_layers(checkpoint, skeleton, stacks)
        model, report = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=_state(checkpoint, layers, stacks, dtype),
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        _refuse_misfits(checkpoint, type(model).__name__, report)
        for name, module in layers.items():
            q, input_scale = checkpoint[name], name.removesuffix("weight") + "input_scale"
            assert isinstance(q, jaxq.QArray)
            is_static = (
                act_format
                and act_format.has_outer_scale
                and act_format.element == q.format.element
                and input_scale in checkpoint
            )
            act_scale = to_torch(jnp.asarray(checkpoint[input_scale])) if is_static else None
            model.set_submodule(
                module,
                QuantizedLinear(
                    PackedWeight(to_torch(q)), model.get_submodule(module).bias, dtype, act_format, act_scale
                ),
            )
        for module, variant in experts.items():
            loaded = jaxq.load_experts(checkpoint, module, variant=variant, act_format=act_format)
            model.set_submodule(module, Experts.from_jax(loaded).to(dtype))
    if (checkpoint.folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_dict(
            checkpoint.read_json("generation_config.json")
        )
    return model.to(device).eval()


def _config(checkpoint: jaxq.Checkpoint) -> "transformers.PreTrainedConfig":
    import transformers

    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise jaxq.CheckpointError(
            f"{checkpoint.folder / 'config.json'} is missing, or its model_type, {model_type!r}, "
            "is not one that transformers "
            f"{transformers.__version__} has. Code that comes with a checkpoint is never run"
        )
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(checkpoint.model_config)
    except Exception as error:  # Its validators' errors share no base.
        raise jaxq.CheckpointError(
            f"{checkpoint.folder / 'config.json'} is not a valid {model_type} config: {error}"
        ) from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise jaxq.CheckpointError(
            f"{checkpoint.folder} holds a {model_type} model, which is not a causal language model"
        )
    return config


def _stored_dtype(checkpoint: jaxq.Checkpoint) -> torch.dtype:
    matrices = (
        entry.dtype for entry in checkpoint.entries.values() if len(entry.shape) == 2 and entry.dtype.itemsize > 1
    )
    return next((each for each in map(to_torch_dtype, matrices) if each.is_floating_point), torch.bfloat16)


def _packed_experts(
    checkpoint: jaxq.Checkpoint, skeleton: "transformers.PreTrainedModel"
) -> dict[str, jaxq.ExpertVariant]:
    """gpt-oss's expert layers, by their modules' names."""
    return {
        name: jaxq.get_variant("gpt_oss")._replace(limit=float(module.limit), slope=float(module.alpha))
        for name, module in skeleton.named_modules()
        if type(module).__name__ == "GptOssExperts"
        and all(f"{name}.{stack}.weight" in checkpoint for stack in _GPT_OSS_STACKS)
    }


def _packed_layers(
    checkpoint: jaxq.Checkpoint, skeleton: "transformers.PreTrainedModel", stacks: set[str]
) -> dict[str, str]:
    """The model's linear layer for each quantized weight that has one."""
    linear = {f"{name}.weight": name for name, module in skeleton.named_modules() if type(module) is nn.Linear}
    linear |= {name.removeprefix(f"{skeleton.base_model_prefix}."): module for name, module in linear.items()}
    quantized = [name for name, entry in checkpoint.entries.items() if entry.format and name not in stacks]
    if decoded := [name for name in quantized if name not in linear]:
        warnings.warn(
            f"{len(decoded)} weights, such as {decoded[0]}, are not those of an nn.Linear, and are decoded",
            stacklevel=3,
        )
    return {name: linear[name] for name in quantized if name in linear}


def _state(
    checkpoint: jaxq.Checkpoint, layers: dict[str, str], stacks: set[str], dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    state = {}
    for name, entry in checkpoint.entries.items():
        if name in layers:  # It takes no memory, and lets transformers check the shape.
            state[name] = torch.zeros((), dtype=dtype).expand(entry.shape)
        elif name in stacks:
            state[name.removesuffix(".weight")] = torch.zeros((), dtype=dtype).expand(entry.shape).mT
        elif not name.endswith(_ACTIVATION_SCALES):
            dense_name, values = checkpoint.dense(name, to_jax_dtype(dtype))
            state[dense_name] = torch.from_dlpack(values)
    return state


def _refuse_misfits(checkpoint: jaxq.Checkpoint, model: str, report: dict[str, Collection[PyTree]]) -> None:
    """transformers would go on, with random weights in the gaps."""
    if missing := report["missing_keys"]:
        raise jaxq.CheckpointError(f"{checkpoint.folder} lacks {min(missing)!r}, which a {model} needs")
    if mismatched := report["mismatched_keys"]:
        name, found, needed = min(mismatched)
        raise jaxq.CheckpointError(
            f"{checkpoint.folder}: {name!r} has shape {tuple(found)}, but its config needs {tuple(needed)}"
        )
    if smoothing := [name for name in report["unexpected_keys"] if name.endswith(".pre_quant_scale")]:
        raise jaxq.CheckpointError(
            f"{checkpoint.folder}: {min(smoothing)!r} rescales a layer's input, which a {model} does not do"
        )
    if unused := report["unexpected_keys"]:
        warnings.warn(f"a {model} has no use for {len(unused)} tensor(s), such as {min(unused)!r}", stacklevel=3)
