"""Finds a checkpoint's files, on disk or on the Hugging Face Hub, and reads its JSON."""

import glob
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxq.checkpoint.errors import CheckpointError

CONFIG, MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD = re.compile(r".*-\d+-of-\d+\.safetensors")
REPLACED_PREFIX = ".replaced-"
# What travels with a model's weights: its configs, tokenizer and licence, and never its code.
COMPANIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "LICENSE*")


def locate(path_or_hub_id: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A local file or folder. What exists on disk is never looked for on the Hub."""
    path = Path(path_or_hub_id).expanduser()
    if path.exists():
        return path
    is_name = isinstance(path_or_hub_id, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path_or_hub_id)
    if not is_name or path.suffix == ".safetensors":
        raise CheckpointError(f"{path} does not exist; pass a safetensors file, a folder, or a model's name on the Hub")
    return _download(str(path_or_hub_id), revision)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path} as JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, but must hold a JSON object")
    return content


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if key == "text_config" and isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in ("quantization_config", "expert_dtype")
    }


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's file, relative to the index's folder."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{path} has no weight_map that lists tensors")
    for name, file in weight_map.items():
        # By its text and not by where it leads, since the Hub's cache is made of links. Windows knows both slashes.
        if (
            not isinstance(file, str)
            or ".." in file.replace("\\", "/").split("/")
            or file.startswith(("/", "\\"))
            or file[1:2] == ":"
        ):
            raise CheckpointError(f"{path} puts {name!r} in {file!r}, which is outside its folder")
    return weight_map


def entry_point(path: Path) -> Path:
    """The file that says what a checkpoint holds: an index, or its only safetensors file."""
    if not path.is_dir():
        return path
    for name in (SINGLE, INDEX):  # In the order in which transformers looks.
        if (path / name).exists():
            return path / name
    files = sorted(path.glob("*.safetensors"))
    if replaced := next(path.glob(f"{REPLACED_PREFIX}*"), None):
        raise CheckpointError(
            f"a save to {path} was interrupted; the files that it had set aside are whole in {replaced}"
        )
    if len(files) == 1 and not SHARD.fullmatch(files[0].name):
        return files[0]
    if files:
        raise CheckpointError(f"{path} has {files[0].name} but no {INDEX}, so it may be incomplete; restore the index")
    raise CheckpointError(f"{path} has no safetensors file. Pickled weights, such as pytorch_model.bin, are never read")


def _download(name: str, revision: str | None) -> Path:
    import huggingface_hub  # Slow to import.

    try:
        options: dict[str, Any] = {"revision": revision, "ignore_patterns": "*/*"}
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=[*COMPANIONS, SINGLE], **options))
        if not (folder / SINGLE).exists():  # A repository may hold the same weights twice, so follow its index.
            files = (
                map(glob.escape, set(read_index(folder / INDEX).values()))
                if (folder / INDEX).exists()
                else ["*.safetensors"]
            )
            huggingface_hub.snapshot_download(name, allow_patterns=list(files), revision=folder.name)
    except CheckpointError:
        raise
    except Exception as error:  # Those of the hub and of its HTTP client share no base.
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"{name} is not on disk, and cannot be fetched from the Hub: {reason}") from error
    return folder
