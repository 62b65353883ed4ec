"""`load_model`."""

import logging
import os
import warnings
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import jax
import torch

import jaxq
from torch_bridge.runtime.devices import jax_device
from torch_bridge.runtime.dtypes import to_jax_dtype, to_torch_dtype
from torch_bridge.runtime.typing import PyTree

if TYPE_CHECKING:
    import transformers


def load_model(
    path_or_hub_id: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    act_format: str | jaxq.Format | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    model_class: type | None = None,
) -> "transformers.PreTrainedModel":
    """Loads a checkpoint as a transformers model, whose quantized linear layers and experts stay packed.

    It runs no remote code. A quantized weight that fits no packed layer is decoded, with a warning.

    Args:
        path_or_hub_id: As for `jaxq.load`.
        dtype: That of everything that is not packed; by default the config's, or else the file's.
        device: Where the model ends up.
        act_format: Quantizes the packed layers' inputs too. "fp8" with FP8 weights, and "nvfp4" with NVFP4 weights,
            use the checkpoint's static scales where it has them. By default, what jaxq noted when it saved the model.
        revision: As for `jaxq.load`.
        token: As for `jaxq.load`.
        model_class: A transformers class or auto class. By default a causal language model where the files make one,
            and otherwise the class that the config names.

    Returns:
        The model, in evaluation mode.

    Raises:
        jaxq.CheckpointError: If the files lack a tensor that the model needs, or have one of another shape.

    Example:
        ```py
        model = torch_bridge.load_model("folder/from/jaxq-convert", device="cuda")
        ```
    """
    try:
        import transformers  # Optional, and slow to import.
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"load_model needs {error.name}; install jaxq with its `models` extra", name=error.name
        ) from error

    from torch_bridge.huggingface import skeleton, stored
    from torch_bridge.huggingface.config import JaxqConfig

    settings = JaxqConfig(act_format=None if act_format is None else jaxq.get_format(act_format))
    with jax.default_device(jax_device(torch.device("cpu"))):
        settings.checkpoint = checkpoint = jaxq.load(path_or_hub_id, revision=revision, token=token)
        config = skeleton.config_of(checkpoint)
        dtype = dtype or config.dtype or _stored_dtype(checkpoint)
        empty = skeleton.skeleton(model_class, config) if model_class else skeleton.default_skeleton(checkpoint, config)
        sources = stored.sources_of(checkpoint, empty)
        decoded = stored.to_decode(checkpoint, empty, sources)
        model, report = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict=dict(_state(checkpoint, stored.unclaimed(checkpoint, sources), set(decoded), dtype)),
            quantization_config=settings,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    model.name_or_path = model.config.name_or_path = os.fspath(path_or_hub_id)  # peft stores it as an adapter's base.
    report["mismatched_keys"] = [*report["mismatched_keys"], *_reshaped(model, empty)]
    _refuse_misfits(checkpoint, type(model).__name__, report)
    if decoded:
        warnings.warn(
            f"{len(decoded)} weights, such as {decoded[0]}, fit no layer that stays packed, and are decoded",
            stacklevel=2,
        )
    if not model_class and config.sub_configs and type(model.config) is not type(config):
        logging.getLogger("jaxq").warning(
            "this is only the %s; model_class= loads the whole model", type(model).__name__
        )
    if (checkpoint.folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_dict(
            checkpoint.read_json("generation_config.json")
        )
    return model.to(device).eval()


def _stored_dtype(checkpoint: jaxq.Checkpoint) -> torch.dtype:
    matrices = (
        entry.dtype for entry in checkpoint.entries.values() if len(entry.shape) == 2 and entry.dtype.itemsize > 1
    )
    return next((each for each in map(to_torch_dtype, matrices) if each.is_floating_point), torch.bfloat16)


def _state(
    checkpoint: jaxq.Checkpoint, names: list[str], decoded: set[str], dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    for name in names:
        if checkpoint.entries[name].format and name not in decoded:
            yield name, torch.empty(0)  # For transformers to report as unused.
        else:
            dense_name, values = checkpoint.dense(name, to_jax_dtype(dtype))
            yield dense_name, torch.from_dlpack(values)


def _reshaped(model: torch.nn.Module, empty: torch.nn.Module) -> Iterator[tuple[str, torch.Size, torch.Size]]:
    """Some releases of transformers, such as 5.17, take a tensor of any shape if there is a quantizer."""
    shapes = {name: each.shape for name, each in empty.named_parameters()}
    for name, each in model.named_parameters():
        if shapes.get(name, each.shape) != each.shape:
            yield name, each.shape, shapes[name]


def _refuse_misfits(checkpoint: jaxq.Checkpoint, model: str, report: dict[str, Collection[PyTree]]) -> None:
    """transformers would go on, with random weights in the gaps."""
    if missing := report["missing_keys"]:
        raise jaxq.CheckpointError(
            f"{checkpoint.folder} lacks {min(missing)!r}, which a {model} needs; "
            "from_pretrained with JaxqConfig() would start it at random"
        )
    if mismatched := report["mismatched_keys"]:
        name, found, needed = min(mismatched)
        raise jaxq.CheckpointError(
            f"{checkpoint.folder}: {name!r} has shape {tuple(found)}, but its config needs {tuple(needed)}"
        )
    if unused := report["unexpected_keys"]:
        warnings.warn(
            f"a {model} has no use for {len(unused)} tensor(s), such as {min(unused)!r}; another model_class may",
            stacklevel=3,
        )
