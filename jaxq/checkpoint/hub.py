"""Fetches a checkpoint from the Hugging Face Hub: its configs first, so that what cannot be read is not downloaded."""

import contextlib
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jaxq.checkpoint import companions
from jaxq.checkpoint.config import read_quantization
from jaxq.checkpoint.decoding import refuse_unreadable
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.location import (
    CONFIG,
    INDEX,
    SINGLE,
    entry_point,
    find_index,
    read_index,
    read_json_if_present,
    resolve_source,
    series_of,
)


def locate(path_or_hub_id: str | os.PathLike[str], revision: str | None, token: str | bool | None) -> Path:
    """A local file or folder. What exists on disk is never looked for on the Hub."""
    path = resolve_source(path_or_hub_id)
    if os.path.lexists(path):
        return path
    is_name = isinstance(path_or_hub_id, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path_or_hub_id)
    if not is_name or path.suffix == ".safetensors":
        raise CheckpointError(f"{path} does not exist; pass a safetensors file, a folder, or a model's name on the Hub")
    try:
        return _download(str(path_or_hub_id), revision, token)
    except CheckpointError:
        raise
    except Exception as error:  # Those of the hub and of its HTTP client share no base.
        raise CheckpointError(
            f"{path_or_hub_id} is not on disk, and cannot be fetched from the Hub: {_reason(error)}"
        ) from error


def _download(name: str, revision: str | None, token: str | bool | None) -> Path:
    from huggingface_hub import snapshot_download  # Slow to import.
    from huggingface_hub.errors import LocalEntryNotFoundError as NotCached

    def fetch(patterns: Sequence[str], ignored: Sequence[str] = ()) -> Path:
        return Path(
            snapshot_download(
                name, revision=revision, token=token, allow_patterns=list(patterns), ignore_patterns=list(ignored)
            )
        )

    try:
        folder = fetch(companions.PATTERNS, ["*/*"])
    except NotCached:  # Offline, the config is enough.
        folder = fetch([CONFIG])
    revision = folder.name  # The commit, so that every file is of the same one.
    refuse_unreadable(read_quantization(folder, read_json_if_present(folder / CONFIG)))

    # A repository may hold the same weights twice, so take the one file or follow the index.
    fetched = [glob.escape(file.name) for file in folder.glob("*.json")]  # The library warns if nothing matches.
    fetch([SINGLE, *fetched])
    if not (folder / SINGLE).exists() or entry_point(folder).name == INDEX:
        index = find_index(folder)
        fetch(_shard_patterns(index)) if index else fetch(["*.safetensors"], ["*/*"])
    if modules := companions.module_folders(folder):
        with contextlib.suppress(NotCached):
            fetch([f"{glob.escape(module)}/*" for module in modules], companions.CODE)
    return folder


def _shard_patterns(index: Path) -> list[str]:
    """The index's files, and any shard of their series that it omits."""
    return sorted({"*".join(map(glob.escape, series_of(file) or [file])) for file in read_index(index).values()})


def _reason(error: BaseException) -> str:
    """On one line, with the server's own words, which the library may leave in the cause."""
    reason = " ".join(str(error).split())
    said = getattr(error.__cause__, "server_message", None)
    return f"{reason} The Hub said: {said}" if said and said not in reason else reason
