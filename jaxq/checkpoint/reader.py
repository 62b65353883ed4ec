"""`load`."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxq.checkpoint import placement
from jaxq.checkpoint.dialects import READERS
from jaxq.checkpoint.entries import Entry, Factor, Packed
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.location import CONFIG, MODELOPT_CONFIG, locate, read_json, without_quantization
from jaxq.checkpoint.shards import Shards, Span, Stored
from jaxq.formats.dtypes import BF16, E8M0, FP8_DTYPES
from jaxq.formats.sharding import shard_counts
from jaxq.ops.quantize import dequantize

Window = slice | Sequence[int] | None

_ONLY_IN_QUANTIZED_WEIGHTS = (
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "weight_packed",
    "weight_g_idx",
    "qweight",
)


def load(
    path_or_hub_id: str | os.PathLike[str],
    *,
    revision: str | None = None,
    shardings: Mapping[str, NamedSharding] | None = None,
) -> "Checkpoint":
    """Opens a safetensors file, a folder, or a model on the Hugging Face Hub, which is downloaded first.

    Only headers are read here. Raises `CheckpointError` if the files do not fit together.

    `shardings` maps names, or globs of them, to where tensors go. The first that matches counts. Each process then
    reads only what its own devices hold.
    """
    return Checkpoint(locate(path_or_hub_id, revision), shardings)


class Checkpoint(Mapping[str, Any]):
    """Tensors by name, each read anew when it is asked for.

    A weight and its scales are one `QArray`, under "<module>.weight". A static activation scale is
    "<module>.input_scale", and multiplies. A 64-bit tensor stays in NumPy if JAX would narrow it.

    Attributes:
        folder: Where its files are.
        config: Its config.json, or empty.
        dialect: Its `quant_method`, or None if the config names none.
        entries: Each tensor's `shape`, `dtype`, `format` and `nbytes`, known without reading it.
        formats: Those of its quantized weights.
    """

    def __init__(self, path: Path, shardings: Mapping[str, NamedSharding] | None = None) -> None:
        shards = Shards(path)
        self.folder = shards.path.parent
        self.config = read_json(self.folder / CONFIG) if (self.folder / CONFIG).exists() else {}
        source, settings = _settings(self.folder, self.config)
        self.dialect: str | None = settings.get("quant_method")
        self.entries = _entries(dict(shards), source, settings)
        self.formats = tuple(dict.fromkeys(entry.format for entry in self.entries.values() if entry.format))
        self._shardings = placement.assign(self.entries, shardings or {})

    def __getitem__(self, name: str) -> Any:
        return self.read(name, self._shardings.get(name))

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def model_config(self) -> dict[str, Any]:
        """The config as an unquantized checkpoint of the model has it."""
        return without_quantization(self.config)

    def read_json(self, file: str) -> dict[str, Any]:
        """A file beside the weights, such as generation_config.json."""
        return read_json(self.folder / file)

    def read(self, name: str, sharding: NamedSharding | None) -> Any:
        """A tensor on this sharding, or with None on the default device."""
        entry = self.entries[name]
        if sharding is None or jax.dtypes.canonicalize_dtype(entry.dtype) != entry.dtype:
            return entry.read()
        return placement.place(name, entry.abstract(), sharding, functools.partial(placement.read_part, entry))

    def window(self, name: str, rows: Window = None, columns: Window = None) -> Any:
        """Reads only a part of a tensor's last two axes. Each is a slice or (start, stop), on whole blocks."""
        entry = self.entries[name]
        axes = zip(
            (rows, columns), ("rows", "columns"), (-2, -1), entry.format.block if entry.format else (1, 1), strict=True
        )
        row_span, column_span = (_span(entry, *axis) for axis in axes)
        return entry.read(row_span, column_span)

    def dense(self, name: str, dtype: Any = BF16) -> tuple[str, Any]:
        """A tensor's name and values as an unquantized checkpoint of the model has them. `dtype` is for decoding."""
        entry = self.entries[name]
        if not isinstance(entry, Packed):
            return name, self[name]
        values: jax.Array = dequantize(self[name], dtype)
        return entry.dense_name or name, jnp.swapaxes(values, -1, -2) if entry.dense_is_transposed else values


def _settings(folder: Path, config: Mapping[str, Any]) -> tuple[Path, Mapping[str, Any]]:
    """The file that says how the weights are quantized, and what it says."""
    text_config = config.get("text_config")
    settings = (
        config.get("quantization_config")
        or (isinstance(text_config, dict) and text_config.get("quantization_config"))
        or {}
    )
    source = folder / CONFIG
    if isinstance(settings, dict) and "quant_method" not in settings and (folder / MODELOPT_CONFIG).exists():
        source = folder / MODELOPT_CONFIG
        settings = read_json(source).get("quantization")
        settings = {**settings, "quant_method": "modelopt"} if isinstance(settings, dict) else [settings]
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if settings and str(method) not in READERS:
        raise CheckpointError(
            f"{source} has the unknown quantization method {method!r}; jaxq reads: {', '.join(READERS)}"
        )
    return source, settings


def _entries(tensors: dict[str, Stored], source: Path, settings: Mapping[str, Any]) -> dict[str, Entry]:
    position = {name: index for index, name in enumerate(tensors)}
    entries: list[Entry] = []
    for dialect in [READERS[settings["quant_method"]]] if settings else READERS.values():
        try:
            found = list(dialect.entries(tensors, settings))
        except CheckpointError:
            raise
        except NotImplementedError as error:
            raise CheckpointError(f"{source}: jaxq cannot read {error}") from error
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{source} has a malformed quantization config ({type(error).__name__}: {error})"
            ) from error
        entries += found
        for part in (part for entry in found for part in entry.parts):
            tensors.pop(part.name, None)
    is_quantized = bool(settings or entries)
    entries += [_leftover(stored, is_quantized) for stored in tensors.values()]

    by_name: dict[str, Entry] = {}
    for entry in sorted(entries, key=lambda entry: position[entry.stored.name]):
        if (other := by_name.setdefault(entry.name, entry)) is not entry:
            raise entry.stored.error(f"and {other.stored.name!r} are both {entry.name!r}")
    return by_name


def _leftover(stored: Stored, is_quantized: bool) -> Entry:
    """A tensor that no weight has claimed. Codes or scales among these would be misread as values."""
    module, _, last = stored.name.rpartition(".")
    is_bytes = stored.dtype.itemsize == 1 and last.endswith(("weight", "scale", "scales"))
    if last in _ONLY_IN_QUANTIZED_WEIGHTS or (
        is_quantized and (stored.dtype == E8M0 or (is_bytes and last != "weight"))
    ):
        raise stored.error(
            "is part of a quantized weight whose codes or other parts are missing, or of an unknown kind"
        )
    if is_quantized and len(stored.shape) > 1 and (is_bytes or stored.dtype in FP8_DTYPES):
        raise stored.error(f"holds {stored.dtype} codes, but its scale is missing")
    if is_quantized and last in ("input_scale", "input_global_scale"):
        return Factor(f"{module}.input_scale", stored, divides=last == "input_global_scale")
    return Entry(stored.name, stored)


def _span(entry: Entry, window: Window, what: str, axis: int, block: int | None) -> Span | None:
    if window is None:
        return None
    if len(entry.shape) < -axis:
        raise ValueError(f"{entry.name!r} has shape {entry.shape}, and so no {what}")
    length, block = entry.shape[axis], block or 1
    start, stop, step = window.indices(length) if isinstance(window, slice) else (*window, 1)
    if step != 1 or not 0 <= start <= stop <= length:
        raise ValueError(f"{what} is {window}, but must be a run within the {length} of {entry.name!r}")
    if start % block or (stop % block and stop != length):
        raise ValueError(
            f"{what} {start} to {stop} of {entry.name!r} cut a scale block; use multiples of {block}. "
            f"Its {length} {what} split into this many equal shards: {shard_counts(length, block)}"
        )
    return start, stop
