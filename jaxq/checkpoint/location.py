"""Finds a checkpoint's files on disk, and reads its JSON."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from jaxq.checkpoint.errors import CheckpointError

Json = dict[str, Any]

CONFIG, MODELOPT_CONFIG, MISTRAL_CONFIG = "config.json", "hf_quant_config.json", "params.json"
GPTQ_CONFIG = "quantize_config.json"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD = re.compile(r"(?P<stem>.*)-\d+-of-(?P<count>\d+)\.safetensors")
# A save works in a folder with the first prefix. Old files that could not be put back lie under the second.
SAVING_PREFIX, REPLACED_PREFIX = ".saving-", ".replaced-"
JOURNAL = "moves.json"


def resolve(path: str | os.PathLike[str]) -> Path:
    """The one spelling of a path that guards and writes use: absolute, with no `~`, `..` or link in it."""
    try:
        resolved = Path(os.path.realpath(Path(path).expanduser()))
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            resolved.stat()
    except RuntimeError as error:
        raise CheckpointError(f"{path} starts at the home of an unknown user; spell the folder out") from error
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot use the path {path}: {getattr(error, 'strerror', error)}") from error
    return resolved


def resolve_source(path: str | os.PathLike[str]) -> Path:
    """As `resolve`, but a link to a file stays, since its config lies beside the link, as in the Hub's cache."""
    resolved = resolve(path)
    return resolved if resolved.is_dir() else resolve(Path(path).parent) / Path(path).name


def is_present(path: Path) -> bool:
    """Whether a file is there. A link that leads nowhere is damage, and not absence."""
    if path.is_symlink() and not path.exists():
        raise CheckpointError(f"{path} is a link to {path.readlink()}, which is missing; restore it or delete the link")
    return path.exists()


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path} as JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, but must hold a JSON object")
    return content


def read_json_if_present(path: Path) -> Json:
    return read_json(path) if is_present(path) else {}


def json_text(content: Json) -> str:
    return json.dumps(content, indent=2) + "\n"


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's file, relative to the index's folder."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{path} has no weight_map that lists tensors")
    for name, file in weight_map.items():
        if not stays_inside(file):
            raise CheckpointError(f"{path} puts {name!r} in {file!r}, which is outside its folder")
    return weight_map


def stays_inside(file: object) -> bool:
    """By its text and not by where it leads, since the Hub's cache is made of links. Windows knows both slashes."""
    return (
        isinstance(file, str)
        and ".." not in file.replace("\\", "/").split("/")
        and not file.startswith(("/", "\\"))
        and file[1:2] != ":"
    )


def series_of(file: str) -> tuple[str, str] | None:
    """What a numbered shard's name has before and after its number."""
    match = SHARD.fullmatch(file)
    return (f"{match['stem']}-", f"-of-{match['count']}.safetensors") if match else None


def find_index(folder: Path) -> Path | None:
    """transformers' index, or else the only one, such as Mistral's or diffusers'."""
    if is_present(folder / INDEX):
        return folder / INDEX
    others = list(folder.glob("*.safetensors.index.json"))
    return others[0] if len(others) == 1 else None


def entry_point(path: Path) -> Path:
    """The file that says what a checkpoint holds: an index, or its only safetensors file."""
    if not path.is_dir():
        return path
    if is_present(path / SINGLE):  # transformers looks here first, but an index may add other files to it.
        with contextlib.suppress(CheckpointError):
            if SINGLE in (listed := set(read_index(path / INDEX).values())) and len(listed) > 1:
                return path / INDEX
        return path / SINGLE
    if is_present(path / INDEX):
        return path / INDEX
    unfinished = [journal.parent for journal in path.glob(f"{SAVING_PREFIX}*/{JOURNAL}")]
    if aside := next(iter([*unfinished, *path.glob(f"{REPLACED_PREFIX}*")]), None):
        raise CheckpointError(
            f"a save to {path} is under way or was interrupted; the files that it had set aside are whole in {aside}"
        )
    if index := find_index(path):
        return index
    files = sorted(path.glob("*.safetensors"))
    if shard := next((file for file in files if series_of(file.name)), None):
        raise CheckpointError(f"{path} has {shard.name} but no {INDEX}, so it may be incomplete; restore the index")
    if len(files) > 1:
        raise CheckpointError(f"{path} has {', '.join(file.name for file in files)} and no index; pass one of them")
    if not files:
        raise CheckpointError(
            f"{path} has no safetensors file. Pickled weights, such as pytorch_model.bin, are never read"
        )
    return files[0]
