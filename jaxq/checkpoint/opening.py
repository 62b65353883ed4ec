"""Reads a checkpoint's headers and configs, as they were at one moment."""

import contextlib
import dataclasses
from pathlib import Path
from typing import NamedTuple

from jaxq.checkpoint import notes
from jaxq.checkpoint.config import Quantization, read_quantization
from jaxq.checkpoint.decoding import decode, refuse_unreadable
from jaxq.checkpoint.dialects import WRITERS
from jaxq.checkpoint.entries import Entry, Packed
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.location import CONFIG, Json, entry_point, json_text, read_json_if_present, resolve_source
from jaxq.checkpoint.shards import Shards
from jaxq.checkpoint.spool import METADATA


class Opened(NamedTuple):
    """`doubts` are those of `decode`, about tensors that `save` was given as they are."""

    folder: Path
    config: Json
    dialect: str | None
    entries: dict[str, Entry]
    doubts: dict[str, str]
    notes: notes.Notes


def open_checkpoint(path: Path, *, is_shared: bool = False) -> Opened:
    start = entry_point(resolve_source(path))
    folder, version = start.parent, _version(start)
    config = read_json_if_present(folder / CONFIG)
    quantization = read_quantization(folder, config, start.name)
    refuse_unreadable(quantization)
    shards = Shards(start)
    stored = {**shards, **shards.unlisted()}
    if is_shared:
        stored = {name: dataclasses.replace(each, is_shared=True) for name, each in stored.items()}
    entries, doubts = decode(stored, quantization)
    # A commit takes the entry point away first and brings the new one last, so one that overlapped shows here.
    if _version(start) != version:
        raise CheckpointError(f"{folder} was saved to while it was being opened; load it again")
    for name, doubt in doubts.items():
        if quantization.method not in (None, *WRITERS) or not _is_as_saved(entries[name], folder / CONFIG, config):
            raise CheckpointError(doubt)
    model_notes = _read_notes(quantization, entries)
    for name in (f"{module}.weight" for module in model_notes.transposed):
        if isinstance(entry := entries.get(name), Packed):
            entries[name] = dataclasses.replace(entry, dense_is_transposed=True)
    return Opened(folder, config, quantization.method, entries, doubts, model_notes)


def _read_notes(quantization: Quantization, entries: dict[str, Entry]) -> notes.Notes:
    quantized = [name.removesuffix(".weight") for name, entry in entries.items() if entry.format]
    try:
        return notes.from_json(quantization.settings.get(notes.KEY, {}), quantized)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"{quantization.source} has a malformed {notes.KEY!r} section: {error}") from error


def _version(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_ctime_ns
    return None


def _is_as_saved(entry: Entry, config_file: Path, config: Json) -> bool:
    """Whether `save` could have written it. It takes tensors of any name, and they must come back."""
    return (
        entry.stored.metadata == METADATA
        and config_file.exists()
        and config_file.read_bytes().splitlines() == json_text(config).encode().splitlines()
    )
