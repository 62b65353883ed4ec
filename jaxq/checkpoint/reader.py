"""`load`."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jaxq.checkpoint import placement
from jaxq.checkpoint.config import without_quantization
from jaxq.checkpoint.entries import Entry, Packed, Tensor
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.hub import locate
from jaxq.checkpoint.location import Json, read_json
from jaxq.checkpoint.notes import Notes
from jaxq.checkpoint.opening import open_checkpoint
from jaxq.checkpoint.shards import Span
from jaxq.formats.dtypes import BF16
from jaxq.formats.qarray import QArray
from jaxq.formats.sharding import shard_counts
from jaxq.ops.quantize import dequantize

Window = slice | Sequence[int] | None


def load(
    path_or_hub_id: str | os.PathLike[str],
    *,
    revision: str | None = None,
    shardings: Mapping[str, NamedSharding] | None = None,
    token: str | bool | None = None,
    mmap: bool = False,
) -> "Checkpoint":
    """Opens a safetensors checkpoint, quantized or not, in any dialect that jaxq reads. Only its headers are read here.

    Args:
        path_or_hub_id: A file, a folder, or a model's name on the Hugging Face Hub, which is downloaded first. What
            exists on disk is never looked for on the Hub.
        revision: A branch, tag or commit on the Hub.
        shardings: Maps names, or globs of them, to where tensors go. The first that matches counts. Each process then
            reads only what its own devices hold.
        token: For a gated or private model; by default `HF_TOKEN`, or that of `hf auth login`.
        mmap: Lets arrays on the CPU use the file's own pages, read-only, where they are aligned as `save` aligns them.
            The file must not be rewritten in place while they live.

    Returns:
        A mapping from names to tensors, in which a weight and its scales are one `QArray`.

    Raises:
        CheckpointError: If the files do not fit together, or are quantized in a way that jaxq does not read.

    Example:
        ```python
        jaxq.save({"up.weight": jaxq.quantize(jnp.ones((16, 32)), "nvfp4")}, "packed")
        w = jaxq.load("packed")["up.weight"]  # A QArray, which is read now.
        ```
    """
    return Checkpoint(locate(path_or_hub_id, revision, token), shardings, mmap=mmap)


class Checkpoint(Mapping[str, Tensor]):
    """A checkpoint that `load` has opened: a mapping from names to tensors, each read anew when it is asked for.

    A weight and its scales are one `QArray`, under `<module>.weight`. A static activation scale is
    `<module>.input_scale`, and multiplies. A 64-bit tensor stays in NumPy if JAX would narrow it.

    Attributes:
        folder: Where its files are.
        config: Its config.json, or empty.
        dialect: Its `quant_method`, or None if the config names none.
        entries: Each tensor's `shape`, `dtype`, `format` and `nbytes`, known without reading it.
        formats: The distinct formats of its quantized weights.
        notes: What jaxq noted in its config.
    """

    _doubts: Mapping[str, str] = MappingProxyType({})  # Release 0.1 pickled none.
    notes = Notes()

    def __init__(self, path: Path, shardings: Mapping[str, NamedSharding] | None = None, *, mmap: bool = False) -> None:
        opened = open_checkpoint(path, is_shared=mmap)
        self.folder = opened.folder
        self.config = opened.config
        self.dialect = opened.dialect
        self.entries = opened.entries
        self.notes = opened.notes
        self._doubts = opened.doubts
        if self._doubts:
            warnings.warn(next(iter(self._doubts.values())), stacklevel=3)
        self.formats = tuple(dict.fromkeys(entry.format for entry in self.entries.values() if entry.format))
        self._shardings = placement.assign(self.entries, shardings or {})

    def __getitem__(self, name: str) -> Tensor:
        """Reads a tensor, onto the sharding that `load` was given for it if there is one."""
        return self.read(name, self._shardings.get(name))

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def model_config(self) -> Json:
        """Its config without what that says of quantization, as an unquantized checkpoint of the model has it."""
        return without_quantization(self.config)

    def read_json(self, file: str) -> Json:
        """Reads a JSON file that lies beside the weights, such as generation_config.json."""
        return read_json(self.folder / file)

    def read(self, name: str, sharding: NamedSharding | None) -> Tensor:
        """Reads a tensor onto this sharding, or with None onto the default device."""
        return placement.read(self.entries[name], sharding)

    def window(self, name: str, rows: Window = None, columns: Window = None) -> Tensor:
        """Reads only a part of a tensor's last two axes.

        Args:
            name: The tensor's name.
            rows: A slice or `(start, stop)`, which must not cut a block; by default all.
            columns: The same for the last axis.

        Example:
            ```python
            jaxq.save({"up.weight": jaxq.quantize(jnp.ones((16, 32)), "nvfp4")}, "packed")
            assert jaxq.load("packed").window("up.weight", rows=(0, 8)).shape == (8, 32)
            ```
        """
        entry = self.entries[name]
        axes = zip(
            (rows, columns), ("rows", "columns"), (-2, -1), entry.format.block if entry.format else (1, 1), strict=True
        )
        row_span, column_span = (_span(entry, *axis) for axis in axes)
        return entry.read(row_span, column_span)

    def dense(self, name: str, dtype: DTypeLike = BF16) -> tuple[str, jax.Array | np.ndarray]:
        """Reads a tensor as an unquantized checkpoint of the model has it.

        Args:
            name: The tensor's name here.
            dtype: The type to which a quantized weight is decoded. Any other tensor keeps its own.

        Returns:
            Its name in such a checkpoint, and its values, transposed if the model holds them so.
        """
        if name in self._doubts:
            raise CheckpointError(self._doubts[name])
        entry, value = self.entries[name], self[name]
        if not isinstance(value, QArray):
            return name, value
        assert isinstance(entry, Packed)
        values = dequantize(value, dtype)
        return entry.dense_name or name, jnp.swapaxes(values, -1, -2) if entry.dense_is_transposed else values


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
