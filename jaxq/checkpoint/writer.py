"""`save`, `encode` and `can_save`."""

import json
import numbers
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from jaxq.checkpoint import notes
from jaxq.checkpoint.config import without_quantization
from jaxq.checkpoint.dialects import WRITERS
from jaxq.checkpoint.encoder import Encoder, Tensors
from jaxq.checkpoint.entries import Tensor
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.location import CONFIG, Json, json_text, read_json_if_present, resolve
from jaxq.checkpoint.members import with_stacks_parted
from jaxq.checkpoint.opening import open_checkpoint
from jaxq.checkpoint.spool import write_shards
from jaxq.checkpoint.staging import is_weights, staged
from jaxq.formats.format import Format, get_format


@runtime_checkable
class TransformersConfig(Protocol):
    def to_json_string(self) -> str: ...


def save(
    tensors: Mapping[str, Tensor | np.generic],
    path: str | os.PathLike[str],
    *,
    dialect: str = "compressed-tensors",
    config: Mapping[str, object] | TransformersConfig | None = None,
    max_shard_bytes: int = 5 * 10**9,
    companions: Iterable[str | os.PathLike[str]] = (),
) -> None:
    """Writes tensors as a Hugging Face checkpoint: a folder with safetensors files and a config.json.

    It replaces the checkpoint that the folder holds, and keeps its other files. If it fails, the old one stays.

    Args:
        tensors: JAX or NumPy arrays, and a `QArray` of `[out, in]` under `<module>.weight` for each quantized weight. A
            lazy mapping is read a tensor at a time. Their `Notes`, if they have any, go into the config.
        path: The folder.
        dialect: "compressed-tensors", or "fp8" for DeepSeek's and Qwen's block FP8.
        config: The model's config, as a dict or transformers' object; by default the folder's. It gets its
            `quantization_config` here.
        max_shard_bytes: The largest size of a file. One is larger only if a single weight is.
        companions: Files to copy in with the weights, such as the tokenizer's.

    Raises:
        ValueError: If the dialect cannot hold a weight, which `can_save` tells ahead.

    Example:
        ```python
        w = jaxq.quantize(jnp.ones((16, 32)), "nvfp4")
        jaxq.save({"up.weight": w, "up.bias": jnp.zeros(16)}, "packed", config={"model_type": "mine"})
        ```
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a {type(tensors).__name__}; pass a mapping from names to arrays")
    _check_dialect(dialect)
    if not isinstance(max_shard_bytes, numbers.Real):
        raise TypeError(f"max_shard_bytes is {max_shard_bytes!r}; pass a number of bytes, such as 5 * 10**9")
    if isinstance(config, TransformersConfig):
        config = json.loads(config.to_json_string())
    if not isinstance(config, Mapping | None):
        raise TypeError(f"config is a {type(config).__name__}; pass a dict or transformers' config object")
    folder, files = resolve(path), [Path(each) for each in companions]
    if weights := next((file for file in files if is_weights(file.name)), None):
        raise ValueError(f"companions has {weights}, which would be taken for the new weights; leave it out")
    configs = [] if config is None else [dict(config)]

    def find_config() -> tuple[()]:
        if not configs:
            configs.append(read_json_if_present(folder / CONFIG))
        return ()

    with staged(folder, find_config) as stage:
        for file in files:
            shutil.copyfile(file, stage / file.name)
        write(with_stacks_parted(tensors), stage, dialect, configs[0], max_shard_bytes)


def encode(
    tensors: Mapping[str, Tensor | np.generic],
    *,
    dialect: str = "compressed-tensors",
    config: Mapping[str, object] | None = None,
) -> tuple[Tensors, Json | None]:
    """Returns what `save` would write, for a framework that writes the files itself.

    Args:
        tensors: As for `save`.
        dialect: As for `save`.
        config: The model's config, as a dict.

    Returns:
        The NumPy arrays by their names in the files, and the `quantization_config`, which is None if nothing needs one.

    Example:
        ```python
        stored, settings = jaxq.encode({"up.weight": jaxq.quantize(jnp.ones((16, 32)), "nvfp4")})
        assert sorted(stored) == ["up.weight_global_scale", "up.weight_packed", "up.weight_scale"]
        ```
    """
    _check_dialect(dialect)
    tensors = with_stacks_parted(tensors)
    encoder = Encoder(dialect, dict(config or {}), notes.notes_of(tensors))
    stored = {name: value for group in encoder.encode(tensors) for name, value in group.items()}
    return stored, encoder.config().get("quantization_config")


def can_save(format: str | Format, shape: Sequence[int], dialect: str = "compressed-tensors") -> bool:
    """Tells whether `save` can write a matrix of this format and shape.

    Args:
        format: A name or a `Format`.
        shape: That of the values, `[out, in]`.
        dialect: As for `save`.

    Example:
        ```python
        assert jaxq.can_save("nvfp4", (16, 32))
        assert not jaxq.can_save("nvfp4", (16, 24))  # Its rows are not whole blocks of 16.
        ```
    """
    _check_dialect(dialect)
    return not WRITERS[dialect].objection(get_format(format), tuple(shape))


def _check_dialect(dialect: str) -> None:
    if dialect not in WRITERS:
        raise ValueError(f"unknown dialect {dialect!r}; jaxq writes: {', '.join(WRITERS)}")


def write(
    tensors: Mapping[str, Tensor | np.generic], stage: Path, dialect: str, config: Json, max_shard_bytes: float
) -> list[str]:
    """Writes the weights and the config into a folder that has neither, and checks that they load.

    Returns:
        What other readers would object to.
    """
    encoder = Encoder(dialect, config, notes.notes_of(tensors))
    write_shards(encoder.encode(tensors), stage, max_shard_bytes)
    (stage / CONFIG).write_text(json_text(without_quantization(config) | encoder.config()), encoding="utf-8")
    try:
        open_checkpoint(stage)
    except CheckpointError as error:
        reason = str(error).replace(f"{stage}{os.sep}", "")
        raise ValueError(f"these tensors would not load again: {reason}") from error
    return encoder.objections()
