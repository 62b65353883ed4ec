"""The work of `jaxq convert`: writes a checkpoint again in another format."""

import ctypes
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxq.checkpoint import staging
from jaxq.checkpoint.companions import companions_of, stale_companions
from jaxq.checkpoint.config import params_without_quantization, without_quantization
from jaxq.checkpoint.conversion import LazyMapping, Quantizer, apply_plan, to_nearest, with_stacks_joined
from jaxq.checkpoint.decoding import CACHE_SCALES, INPUT_SCALES
from jaxq.checkpoint.entries import Entry, Packed, Tensor
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.location import CONFIG, MISTRAL_CONFIG, MODELOPT_CONFIG, Json, json_text, read_json
from jaxq.checkpoint.notes import Notes
from jaxq.checkpoint.overlap import refuse_overlap
from jaxq.checkpoint.reader import Checkpoint
from jaxq.checkpoint.serving import dynamic_act_format, static_act_format
from jaxq.checkpoint.writer import write
from jaxq.formats.dtypes import BF16, F32, INT4
from jaxq.formats.format import Format, format_with
from jaxq.formats.qarray import QArray
from jaxq.ops.quantize.api import dequantize
from jaxq.plan import Weight, make_plan
from jaxq.plan.decisions import matches_any
from jaxq.plan.weights import weights_by_name

_LARGEST_SHARD = 5 * 10**9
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
    objections: list[str]


Survey = Callable[[Checkpoint, list[Weight]], tuple[list[Weight], list[str]]]


class Conversion:
    """Of a checkpoint to formats, or with None to bf16. What cannot be converted is refused here.

    Args:
        skip: Patterns of modules to leave, beside the plan's own.
        activations: "dynamic", "static" or "none"; by default none, but for static scales that still hold.
        survey: Adds to what the weights' names tell, and lists the linear layers that have no tensor.

    Attributes:
        plan: Before `write`, a calibration may give its weights other formats.
        quantizer: It may also round them in its own way,
        input_scales: and must give these for static activations.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        formats: Mapping[str, Format | None] | None,
        skip: Sequence[str],
        activations: str | None = None,
        survey: Survey | None = None,
    ) -> None:
        _refuse_smoothing(checkpoint)
        self._checkpoint, self.activations = checkpoint, activations
        self.quantizer: Quantizer = to_nearest
        self.input_scales: Mapping[str, np.ndarray] = {}
        self._entries: dict[str, Entry] = {}  # By their names in an unquantized checkpoint.
        for entry in checkpoint.entries.values():
            name = entry.dense_name if isinstance(entry, Packed) and entry.dense_name else entry.name
            if (other := self._entries.setdefault(name, entry)) is not entry:
                raise entry.stored.error(f"and {other.stored.name!r} would both be written as {name!r}")
        described = {name: _as_dense(entry) for name, entry in self._entries.items()}
        weights, self._tied = list(weights_by_name(described, checkpoint.config)), list[str]()
        if survey and formats:
            weights, self._tied = survey(checkpoint, weights)
        for option, patterns in (("--skip", skip), ("--format", [each for each in formats or () if each != "*"])):
            if unmatched := [each for each in patterns if not matches_any(each, weights)]:
                raise ValueError(
                    f"{option} {unmatched[0]!r} matches no module; give whole parts of one dotted name, or a glob"
                )
        self._is_dequantizing = formats is None
        choices = {**dict.fromkeys(skip), **{key: each for key, each in (formats or {}).items() if key not in skip}}
        self.plan = make_plan(weights, choices, for_files=True)
        if activations in ("dynamic", "static") and {each.element for each in self.plan.formats.values()} == {INT4}:
            raise ValueError("INT4 weights are written for wide activations; leave out --activations")
        if activations == "dynamic" and not any(map(dynamic_act_format, self.plan.formats.values())):
            raise ValueError(
                "--activations dynamic needs FP8 or MX weights; NVFP4 activations need a calibrated scale, "
                "so leave the option out, or pass --activations static"
            )
        if activations == "static" and not all(map(static_act_format, self.plan.formats.values())):
            raise ValueError("--activations static needs weights in fp8, fp8_row or nvfp4; pass --activations dynamic")
        self._dropped = self._outdated_scales()
        for name in self._dropped:
            del self._entries[name]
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
            tensors = self._tensors(written, advance)
            shard_bytes = min(max(sizes, default=0), _LARGEST_SHARD)  # As large as the source's.
            objections = write(tensors, stage, dialect, self._config(), shard_bytes)
            size = sum(file.stat().st_size for file in stage.glob("*.safetensors"))
        wide = [
            Wide(name, written.get(name, step.nbytes), step.reason)
            for name, step in self.plan.items()
            if step.reason and name in self._entries and not self._is_dequantizing
        ]
        removed = [name for name in stale if name not in self._companions]
        counts = len(self._entries), len(self.plan.formats)
        return Summary(*counts, sum(sizes), size, wide, self._dropped, unread, removed, objections)

    def _tensors(self, written: dict[str, int], advance: Callable[[int], None]) -> LazyMapping[Tensor]:
        unread = set(self._entries)

        def dense(name: str) -> Tensor:
            if name in self.input_scales:
                return self.input_scales[name]
            if _MALLOC_TRIM:  # glibc keeps the gaps that freed tensors leave, so the peak would creep up.
                _MALLOC_TRIM(ctypes.c_size_t(0))
            entry, is_quantized = self._entries[name], name in self.plan and self.plan[name].format
            # Requantizing starts from the exact values.
            value = self._checkpoint.dense(entry.name, F32 if is_quantized else BF16)[1]
            if self._is_dequantizing and value.ndim > 1 and value.dtype.kind == "f":
                value = np.asarray(value).astype(BF16)
            if name in unread:
                unread.remove(name)
                written[name] = value.nbytes
                advance(entry.nbytes)
            return value

        stacks = self._checkpoint.notes.stacks
        if self._is_dequantizing:
            return with_stacks_joined(LazyMapping(self._entries, dense), stacks)
        tensors = LazyMapping([*self._entries, *self.input_scales], dense, Notes(stacks=stacks, wide=self._tied))
        act_format_for = {"dynamic": dynamic_act_format, "static": static_act_format}.get(
            self.activations or "", lambda _: None
        )
        return apply_plan(self.plan, tensors, act_format_for, self._quantize)

    def _quantize(self, names: list[str], w: jax.Array | np.ndarray, format: Format, scale: float | None) -> QArray:
        """INT4 in the same groups keeps its codes and scales, since its rule would not find them again."""
        entry = self._entries.get(names[0])
        if isinstance(entry, Packed) and entry.format.element == format.element == INT4:
            q = entry.read()
            if q.format.block == format.block and np.array_equal(dequantize(q, F32), w):
                return q
        return self.quantizer(names, w, format, scale)

    def _outdated_scales(self) -> list[str]:
        """The static scales that would mean nothing, or something else, beside the new weights."""
        entries, formats = self._checkpoint.entries, self.plan.formats
        if not self._checkpoint.formats:
            return []
        last_parts = (*INPUT_SCALES, *CACHE_SCALES) if self._is_dequantizing else INPUT_SCALES
        scales = [name for name in entries if name.rpartition(".")[2] in last_parts]
        # Input scales hold for the format that they were calibrated with, and serve only if every layer has one.
        needed = {name.removesuffix("weight") + "input_scale" for name in formats}
        stored_as = {format_with(each.element, each.block, each.scale_dtype) for each in formats.values()}
        still_hold = len(stored_as) == 1 and set(self._checkpoint.formats) == stored_as and needed <= entries.keys()
        kept = needed if still_hold and self.activations is None else set()
        return [name for name in scales if name not in kept]

    def _config(self) -> Json:
        config = self._checkpoint.config
        if not self._is_dequantizing:
            return config
        return without_quantization(config) | {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in config}

    def _copy_companions(self, stage: Path) -> None:
        for name in self._companions:
            file = self._checkpoint.folder / name
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, stage / name)
            if name == MISTRAL_CONFIG and self._checkpoint.formats:
                (stage / name).write_text(json_text(params_without_quantization(read_json(file))), encoding="utf-8")


def _as_dense(entry: Entry) -> jax.ShapeDtypeStruct:
    is_transposed = isinstance(entry, Packed) and entry.dense_is_transposed
    shape = (*entry.shape[:-2], *entry.shape[:-3:-1]) if is_transposed else entry.shape
    return jax.ShapeDtypeStruct(shape, BF16 if entry.format else entry.dtype)


def _refuse_smoothing(checkpoint: Checkpoint) -> None:
    if smoothing := next((name for name in checkpoint if name.endswith(".pre_quant_scale")), None):
        raise CheckpointError(
            f"{checkpoint.folder}: {smoothing!r} rescales a layer's input, which the converted model would not do"
        )
