"""`load`."""

import dataclasses
import functools
import os
from collections.abc import Iterable

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxq.checkpoint import reader
from jaxq.checkpoint.conversion import quantize_weights
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.location import read_json_if_present
from jaxq.checkpoint.reader import Checkpoint
from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format, get_format
from jaxq.models.assembly import Assembly
from jaxq.models.config import Config
from jaxq.models.decoder import Decoder
from jaxq.ops.attention import attention
from jaxq.plan import Formats
from jaxq.runtime import arguments


def load(
    path_or_hub_id: str | os.PathLike[str] | Checkpoint,
    *,
    format: Formats | None = None,
    dtype: DTypeLike | None = None,
    act_format: str | Format | None = None,
    skip: Iterable[str] | None = None,
    attention_format: str | None = None,
    mesh: Mesh | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
) -> Decoder:
    """Loads a Llama, Mistral, Qwen2, Qwen3, Qwen3-MoE or gpt-oss model. Quantized weights stay packed.

    Args:
        path_or_hub_id: A folder, a model's name on the Hugging Face Hub, or the result of `jaxq.load`.
        format: Quantizes the weights that are wide, one at a time, as `jaxq.quantize_weights` does.
        dtype: The type of the activations and the wide weights: f32, f16 or bf16. By default it is the embedding's, but
            f32 on a CPU, which is several times slower in the others.
        act_format: Quantizes each packed projection's input, with the checkpoint's static scales if it has any. By
            default, that happens only if jaxq saved the model so.
        skip: Patterns of the modules to leave wide. They replace the default: embeddings, heads and routers.
        attention_format: The `format` of `jaxq.attention`, for calls without a cache. By default nothing is rounded.
        mesh: Its last axis splits the heads, and the hidden values or the experts.
        revision: A branch, tag or commit on the Hub.
        token: For a gated or private model, as for `jaxq.load`.

    Raises:
        CheckpointError: For a setting or a tensor that the decoder does not implement, with its name.

    Example:
        ```py
        model = jaxq.models.load("HuggingFaceTB/SmolLM2-135M-Instruct", format="nvfp4")
        logits = model([[1, 4093, 198]])  # [1, 3, vocabulary]
        ```
    """
    if skip is not None and format is None:
        raise ValueError("skip lists what a format leaves wide; pass format too")
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh is a {type(mesh).__name__}; pass a jax.sharding.Mesh")
    head = jax.ShapeDtypeStruct((1, 1, 64), F32)
    jax.eval_shape(functools.partial(attention, format=attention_format), head, head, head)  # It checks the format.
    checkpoint = path_or_hub_id
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = reader.load(checkpoint, revision=revision, token=token)
    if act_format is not None and format is None and not checkpoint.formats:
        raise ValueError("only a packed layer rounds its input, and this model has none; give its weights a format too")
    config = dataclasses.replace(config_of(checkpoint), attention_format=attention_format)
    tensors = checkpoint if format is None else quantize_weights(checkpoint, format, skip=skip)
    dtype = F32 if dtype is None and jax.default_backend() == "cpu" else dtype
    dtype = None if dtype is None else arguments.dtype("dtype", np.dtype(dtype))
    act_format = None if act_format is None else get_format(act_format)
    return Assembly(config, checkpoint, tensors, dtype, act_format, mesh).decoder()


def config_of(checkpoint: Checkpoint) -> Config:
    """generation_config.json may name more end tokens, such as that of a chat's turn."""
    ends = read_json_if_present(checkpoint.folder / "generation_config.json").get("eos_token_id")
    try:
        return Config.from_json(checkpoint.config | ({} if ends is None else {"eos_token_id": ends}))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"the decoder cannot run {checkpoint.folder}: {error}") from error
