"""`save`."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from jaxq.checkpoint.dialects import WRITERS
from jaxq.checkpoint.entries import all_finite
from jaxq.checkpoint.fusion import fused_with, share_global_scale
from jaxq.checkpoint.location import CONFIG, INDEX, SINGLE, read_json, without_quantization
from jaxq.checkpoint.staging import staged
from jaxq.formats.dtypes import F32, FP8_DTYPES
from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray

Tensors = dict[str, np.ndarray]


def save(
    tensors: Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    dialect: str = "compressed-tensors",
    config: Any = None,
    max_shard_bytes: int = 5 * 10**9,
    companions: Iterable[Path] = (),
) -> None:
    """Writes a Hugging Face folder, replacing the checkpoint that it holds. If that fails, the old one stays.

    Args:
        tensors: JAX or NumPy arrays, and QArrays under "<module>.weight". A lazy mapping is read a shard at a time.
        path: The folder.
        dialect: "compressed-tensors", or "fp8" for DeepSeek's and Qwen's block FP8.
        config: The model's config, as a dict or transformers' object; by default the folder's. It gets its
            `quantization_config` here.
        max_shard_bytes: A shard is larger only if one weight is.
        companions: Files to copy in with the weights, such as the tokenizer's.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a {type(tensors).__name__}; pass a mapping from names to arrays")
    if dialect not in WRITERS:
        raise ValueError(f"unknown dialect {dialect!r}; jaxq writes: {', '.join(WRITERS)}")
    folder = Path(path).expanduser()
    if folder.is_file() or folder.suffix == ".safetensors":
        raise ValueError(f"{folder} names a file, but a checkpoint is a folder, which also holds its config")
    if config is None:
        config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    config = without_quantization(json.loads(config.to_json_string()) if hasattr(config, "to_json_string") else config)

    with staged(folder) as stage:
        for file in companions:
            shutil.copyfile(file, stage / file.name)
        encoder = _Encoder(dialect)
        shards = _write_shards(encoder.encode(tensors), stage, max_shard_bytes)
        _write_json(stage / CONFIG, config | encoder.config())
        _name_shards(shards, stage)


class _Encoder:
    """Turns tensors into a dialect's, and remembers what the config must say of them."""

    def __init__(self, dialect: str) -> None:
        self._name, self._dialect = dialect, WRITERS[dialect]
        self._schemes: dict[str, tuple[Format, bool]] = {}
        self._unquantized: list[str] = []
        self._bare_codes: list[str] = []

    def encode(self, tensors: Mapping[str, Any]) -> Iterator[Tensors]:
        """The tensors that belong together, group by group."""
        done: set[str] = set()
        # Input scales last, since a quantized weight takes its own along.
        for first in sorted(tensors, key=lambda name: name.endswith(".input_scale")):
            if first in done:
                continue
            group = {name: tensors[name] for name in fused_with(first, tensors)}
            weights = {name: self._checked(name, value) for name, value in group.items() if isinstance(value, QArray)}
            weights |= share_global_scale({name: q for name, q in weights.items() if q.format.two_level})
            for name, value in group.items():
                module = name.removesuffix(".weight")
                done.update([name, f"{module}.input_scale"] if name in weights else [name])
                yield (
                    self._weight(module, weights[name], tensors.get(f"{module}.input_scale"))
                    if name in weights
                    else self._plain(name, value)
                )

    def config(self) -> dict[str, Any]:
        if not self._schemes:
            return {}
        if self._bare_codes:
            raise TypeError(
                f"{self._bare_codes[0]} is FP8 without a scale, which readers would refuse; make it a QArray"
            )
        # A tied head has no tensor, and must be named all the same.
        unquantized = [each for each in dict.fromkeys([*self._unquantized, "lm_head"]) if each not in self._schemes]
        return {"quantization_config": self._dialect.describe(self._schemes, unquantized)}

    def _checked(self, name: str, q: QArray) -> QArray:
        q.check()
        if not name.endswith(".weight") or q.ndim != 2 or (q.global_scale is not None and q.global_scale.size != 1):
            raise ValueError(
                f"{name} is a QArray of shape {q.shape}, but files hold only matrices called '<module>.weight'"
            )
        if objection := self._dialect.objection(q.format, q.shape):
            raise ValueError(f"{name} is {q.format.name} of shape {q.shape}, but the {self._name} dialect {objection}")
        if not all_finite(np.asarray(q.scales)) or (
            q.global_scale is not None and not 0 < np.asarray(q.global_scale) < np.inf
        ):
            raise ValueError(f"{name} has scales that are not finite, as a weight with NaN or infinity gets")
        return q

    def _weight(self, module: str, q: QArray, input_scale: Any) -> Tensors:
        if input_scale is not None:
            input_scale = np.asarray(input_scale).astype(F32)
            if input_scale.size != 1 or not 0 < input_scale.item() < np.inf:
                raise ValueError(f"{module}.input_scale is {input_scale}, but must be one positive number")
        self._schemes[module] = q.format, input_scale is not None
        return {f"{module}.{part}": value for part, value in self._dialect.stored(q, input_scale).items()}

    def _plain(self, name: str, value: Any) -> Tensors:
        if not isinstance(value, jax.Array | np.ndarray | np.generic):
            raise TypeError(f"{name} is a {type(value).__name__}; pass a JAX or NumPy array, or a QArray")
        if name.endswith(".weight") and value.ndim == 2:
            self._unquantized.append(name.removesuffix(".weight"))
        if value.dtype in FP8_DTYPES and value.ndim > 1:
            self._bare_codes.append(name)
        return {name: np.asarray(value)}


def _write_shards(groups: Iterable[Tensors], stage: Path, max_bytes: int) -> list[dict[str, int]]:
    """Writes files called 0, 1 and so on, which no reader takes for a checkpoint, and returns their tensors' sizes."""
    shards: list[dict[str, int]] = []
    pending: Tensors = {}
    seen: set[str] = set()
    size = 0

    def flush() -> None:
        try:
            safetensors.numpy.save_file(pending, stage / str(len(shards)), {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write a shard in {stage.parent}: {error}") from error
        shards.append({name: value.nbytes for name, value in pending.items()})
        pending.clear()

    for group in groups:
        if repeated := seen.intersection(group):
            raise ValueError(f"two tensors would be stored as {repeated.pop()}; leave a QArray's own parts out")
        seen.update(group)
        added = sum(value.nbytes for value in group.values())
        if pending and size + added > max_bytes:
            flush()
            size = 0
        pending.update({name: np.asarray(value, order="C") for name, value in group.items()})
        size += added
    flush()
    return shards


def _name_shards(shards: list[dict[str, int]], stage: Path) -> None:
    count = len(shards)
    files = [SINGLE] if count == 1 else [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    for number, file in enumerate(files):
        shutil.copymode(stage / CONFIG, stage / str(number))  # The library leaves it readable by its owner alone.
        os.replace(stage / str(number), stage / file)
    if count > 1:
        weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        _write_json(
            stage / INDEX,
            {"metadata": {"total_size": sum(sum(shard.values()) for shard in shards)}, "weight_map": weight_map},
        )


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
