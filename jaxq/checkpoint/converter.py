"""Writes a checkpoint again in another format, as `jaxq convert` does."""

import ctypes
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxq.checkpoint import staging
from jaxq.checkpoint.companions import companions_of, stale_companions
from jaxq.checkpoint.config import params_without_quantization, without_quantization
from jaxq.checkpoint.conversion import NOT_QUANTIZED, LazyMapping, quantize_weights, why_wide
from jaxq.checkpoint.decoding import CACHE_SCALES, INPUT_SCALES
from jaxq.checkpoint.entries import Entry, Packed, Tensor
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.location import CONFIG, MISTRAL_CONFIG, MODELOPT_CONFIG, Json, json_text, read_json
from jaxq.checkpoint.overlap import refuse_overlap
from jaxq.checkpoint.reader import Checkpoint
from jaxq.checkpoint.writer import write
from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.format import Format, format_with
from jaxq.formats.qarray import QArray
from jaxq.names import is_skipped

_LARGEST_SHARD = 5 * 10**9
_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt")
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Wide(NamedTuple):
    """A tensor of two axes or more that was not quantized."""

    name: str
    bytes: int
    reason: str


class Summary(NamedTuple):
    """Sizes are those of the safetensors files."""

    tensors: int
    quantized: int
    bytes_before: int
    bytes_after: int
    wide: list[Wide]
    dropped: list[str]
    unread_files: list[str]
    removed_files: list[str]


class Conversion:
    """Of a checkpoint to a format, or with None to bf16. What cannot be converted is refused here."""

    def __init__(self, checkpoint: Checkpoint, target: Format | None, skip: Sequence[str]) -> None:
        _refuse_unfit_models(checkpoint, target)
        self._checkpoint, self._target, self._skip = checkpoint, target, [*NOT_QUANTIZED, *skip]
        self._dropped = self._outdated_scales()
        self._entries: dict[str, Entry] = {}  # By their names in the result.
        for entry in checkpoint.entries.values():
            name = entry.dense_name if isinstance(entry, Packed) and entry.dense_name else entry.name
            if (other := self._entries.setdefault(name, entry)) is not entry:
                raise entry.stored.error(f"and {other.stored.name!r} would both be written as {name!r}")
        for name in self._dropped:
            del self._entries[name]
        for pattern in skip:
            if not any(is_skipped(name.removesuffix(".weight"), pattern) for name in self._entries):
                raise ValueError(
                    f"--skip {pattern!r} matches no module; give whole parts of one dotted name, or a glob"
                )
        self._files = {part.path for entry in checkpoint.entries.values() for part in entry.parts}
        self._companions = companions_of(checkpoint.folder)

    @property
    def bytes_to_read(self) -> int:
        return sum(entry.nbytes for entry in self._entries.values())

    @staticmethod
    def refuse_occupied(folder: Path) -> None:
        if staging.is_occupied(folder):
            raise CheckpointError(f"{folder} is not empty; pass --force to replace the checkpoint in it")

    def write(self, folder: Path, dialect: str, *, replace: bool, advance: Callable[[int], None]) -> Summary:
        """Into a resolved folder. `advance` gets the source's bytes of each tensor that is done."""
        source = self._checkpoint.folder
        indexes = source.glob("*.safetensors.index.json")
        sources = [*self._files, *indexes, *(source / name for name in (CONFIG, MODELOPT_CONFIG, *self._companions))]
        sizes = [file.stat().st_size for file in self._files]
        unread = sorted(file.name for file in source.glob("*.safetensors") if file not in self._files)
        stale: list[str] = []

        def prepare() -> list[str]:
            stale[:] = stale_companions(folder) if staging.holds_weights(folder) else []
            refuse_overlap(sources, folder, [*self._companions, *stale])
            if not replace:
                self.refuse_occupied(folder)
            return stale

        refuse_overlap(sources, folder, self._companions)  # Before even a lock is made there.
        written: dict[str, int] = {}
        with staging.staged(folder, prepare) as stage:
            self._copy_companions(stage)
            # Shards as large as the source's.
            write(
                self._tensors(written, advance),
                stage,
                dialect,
                self._config(),
                min(max(sizes, default=0), _LARGEST_SHARD),
            )
            size = sum(file.stat().st_size for file in stage.glob("*.safetensors"))
        reasons = {name: self._why_wide(name, entry) for name, entry in self._entries.items()}
        wide = [
            Wide(name, written[name], reason)
            for name, reason in reasons.items()
            if self._target and reason and len(self._entries[name].shape) > 1
        ]
        quantized = sum(reason is None for reason in reasons.values())
        removed = [name for name in stale if name not in self._companions]
        return Summary(len(reasons), quantized, sum(sizes), size, wide, self._dropped, unread, removed)

    def _tensors(self, written: dict[str, int], advance: Callable[[int], None]) -> LazyMapping[Tensor]:
        # Requantizing starts from the exact values.
        dtype = F32 if self._target else BF16
        dense = LazyMapping(self._entries, lambda name: self._checkpoint.dense(self._entries[name].name, dtype)[1])
        tensors = quantize_weights(dense, self._target, skip=self._skip) if self._target else dense

        def converted(name: str) -> Tensor:
            if _MALLOC_TRIM:  # glibc keeps the gaps that freed tensors leave, so the peak would creep up.
                _MALLOC_TRIM(ctypes.c_size_t(0))
            entry, value = self._entries[name], tensors[name]
            if not isinstance(value, QArray) and (
                entry.format or (not self._target and value.ndim > 1 and value.dtype.kind == "f")
            ):
                value = np.asarray(value).astype(BF16)
            written[name] = value.nbytes
            advance(entry.nbytes)
            return value

        return LazyMapping(self._entries, converted)

    def _why_wide(self, name: str, entry: Entry) -> str | None:
        if self._target is None:
            return "bf16 was asked for"
        return why_wide(name, entry.shape, F32 if entry.format else entry.dtype, self._target, self._skip)

    def _outdated_scales(self) -> list[str]:
        """The static scales that would mean nothing, or something else, beside the new weights."""
        entries, target = self._checkpoint.entries, self._target
        if not self._checkpoint.formats:
            return []
        last_parts = INPUT_SCALES if target else (*INPUT_SCALES, *CACHE_SCALES)
        scales = [name for name in entries if name.rpartition(".")[2] in last_parts]
        # Input scales hold for the format that they were calibrated with, and serve only if every layer has one.
        needed = {
            name.removesuffix("weight") + "input_scale"
            for name, entry in entries.items()
            if not self._why_wide(name, entry)
        }
        stored_as = target and format_with(target.element, target.block, target.scale_dtype)
        kept = needed if self._checkpoint.formats == (stored_as,) and needed <= entries.keys() else set()
        return [name for name in scales if name not in kept]

    def _config(self) -> Json:
        config = self._checkpoint.config
        if self._target:
            return config
        return without_quantization(config) | {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in config}

    def _copy_companions(self, stage: Path) -> None:
        for name in self._companions:
            file = self._checkpoint.folder / name
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, stage / name)
            if name == MISTRAL_CONFIG and self._checkpoint.formats:
                (stage / name).write_text(json_text(params_without_quantization(read_json(file))), encoding="utf-8")


def _refuse_unfit_models(checkpoint: Checkpoint, target: Format | None) -> None:
    if target and checkpoint.config.get("model_type") in _TRANSPOSED_MODELS:
        raise CheckpointError(
            f"{checkpoint.folder / CONFIG}: this model stores its weights as [in, out], which no dialect can hold"
        )
    if smoothing := next((name for name in checkpoint if name.endswith(".pre_quant_scale")), None):
        raise CheckpointError(
            f"{checkpoint.folder}: {smoothing!r} rescales a layer's input, which the converted model would not do"
        )
