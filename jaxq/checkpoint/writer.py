"""`save` and `encode`."""

import json
import numbers
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import jax
import numpy as np

from jaxq.checkpoint import notes, serving
from jaxq.checkpoint.config import without_quantization
from jaxq.checkpoint.dialects import WRITERS, compressed_tensors
from jaxq.checkpoint.entries import Scheme, Tensor, all_finite
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.fusion import share_global_scale
from jaxq.checkpoint.location import CONFIG, Json, json_text, read_json_if_present, resolve
from jaxq.checkpoint.members import with_stacks_parted
from jaxq.checkpoint.opening import open_checkpoint
from jaxq.checkpoint.spool import write_shards
from jaxq.checkpoint.staging import is_weights, staged
from jaxq.formats.dtypes import F32, FP8_DTYPES
from jaxq.formats.format import Format, get_format
from jaxq.formats.qarray import QArray
from jaxq.plan import fused_with, stack_of
from jaxq.plan.architectures import architecture_of

Tensors = dict[str, np.ndarray]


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
    """Writes a Hugging Face folder, replacing the checkpoint that it holds. If that fails, the old one stays.

    Args:
        tensors: JAX or NumPy arrays, and QArrays under "<module>.weight". A lazy mapping is read a tensor at a time.
            The `notes` that `load`, `quantize_weights` and `export` give their results go into the config.
        path: The folder.
        dialect: "compressed-tensors", or "fp8" for DeepSeek's and Qwen's block FP8.
        config: The model's config, as a dict or transformers' object; by default the folder's. It gets its
            `quantization_config` here.
        max_shard_bytes: A shard is larger only if one weight is.
        companions: Files to copy in with the weights, such as the tokenizer's.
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
    """What `save` would write, for a framework that writes the files: each tensor, and the `quantization_config`."""
    _check_dialect(dialect)
    tensors = with_stacks_parted(tensors)
    encoder = _Encoder(dialect, dict(config or {}), notes.notes_of(tensors))
    stored = {name: value for group in encoder.encode(tensors) for name, value in group.items()}
    return stored, encoder.config().get("quantization_config")


def can_save(format: str | Format, shape: Sequence[int], dialect: str = "compressed-tensors") -> bool:
    """Whether a dialect holds a matrix of this format and shape."""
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
    encoder = _Encoder(dialect, config, notes.notes_of(tensors))
    write_shards(encoder.encode(tensors), stage, max_shard_bytes)
    (stage / CONFIG).write_text(json_text(without_quantization(config) | encoder.config()), encoding="utf-8")
    try:
        open_checkpoint(stage)
    except CheckpointError as error:
        reason = str(error).replace(f"{stage}{os.sep}", "")
        raise ValueError(f"these tensors would not load again: {reason}") from error
    return encoder.objections()


class _Encoder:
    """Turns tensors into a dialect's, and remembers what the config must say of them."""

    def __init__(self, dialect: str, config: Json, model_notes: notes.Notes) -> None:
        self._name, self._dialect, self._config, self._notes = dialect, WRITERS[dialect], config, model_notes
        self._schemes: dict[str, Scheme] = {}
        self._unquantized: list[str] = []
        self._unquantized_experts: list[str] = []
        self._bare_codes: list[str] = []
        self._cache = compressed_tensors.CacheScales(config)

    def encode(self, tensors: Mapping[str, Tensor | np.generic]) -> Iterator[Tensors]:
        """The tensors that belong together, group by group."""
        if odd := [name for name in tensors if not isinstance(name, str)]:
            raise TypeError(f"a tensor is called {odd[0]!r}; names must be strings")
        done: set[str] = set()
        # Input scales last, since a quantized weight takes its own along.
        for first in sorted(tensors, key=lambda name: name.endswith(".input_scale")):
            if first in done:
                continue
            group = {name: tensors[name] for name in fused_with(first, tensors)}
            weights = {name: self._checked(name, value) for name, value in group.items() if isinstance(value, QArray)}
            two_level = {name: q for name, q in weights.items() if q.format.two_level}
            weights |= share_global_scale(two_level, is_trained=self._notes.is_trained)
            for name, value in group.items():
                module = name.removesuffix(".weight")
                done.update([name, f"{module}.input_scale"] if name in weights else [name])
                yield (
                    self._weight(module, weights[name], tensors.get(f"{module}.input_scale"))
                    if name in weights
                    else self._plain(name, value)
                )
        if self._cache_scheme():
            yield self._cache.respelled()

    def config(self) -> Json:
        if not self._schemes and not self._cache_scheme():
            return {}
        if self._bare_codes:
            raise TypeError(
                f"{self._bare_codes[0]} is FP8 without a scale, which readers would refuse; make it a QArray"
            )
        schemes = self._schemes
        schemes = {name: schemes[each] for each in schemes for name in (each, *self._notes.aliases.get(each, ()))}
        settings = self._dialect.describe(schemes, self._ignored()) | self._cache_scheme()
        section = notes.to_json(self._notes, self._schemes)
        if objection := serving.transformers_objection(self._formats(), self._unquantized, self._notes, self._config):
            section |= {"loads_packed": True, "transformers_objection": objection}
        return {"quantization_config": settings | ({notes.KEY: section} if section else {})}

    def objections(self) -> list[str]:
        declared = [
            module
            for module, scheme in self._schemes.items()
            if scheme.is_static or scheme.act_format or self._dialect is not compressed_tensors
        ]
        return list(serving.objections(self._formats(), self._unquantized, declared, self._notes, self._config))

    def _formats(self) -> dict[str, Format]:
        return {module: scheme.format for module, scheme in self._schemes.items()}

    def _ignored(self) -> list[str]:
        # A tied head has no tensor, and must be named all the same.
        own_heads = architecture_of(self._config).tied_heads
        packed = {name for each in self._schemes for name in (each, *self._notes.aliases.get(each, ()))}
        heads = *self._notes.wide, *own_heads, *(["lm_head"] if packed.isdisjoint(own_heads) else [])
        wide = [each for each in dict.fromkeys([*self._unquantized, *heads]) if each not in packed]
        if self._dialect is not compressed_tensors:  # Its names are no regular expressions.
            aliases = (name for each in wide for name in self._notes.aliases.get(each, ()))
            return list(dict.fromkeys([*wide, *aliases, *self._unquantized_experts]))
        experts = list(map(serving.spelling_of_wide_experts, self._unquantized_experts))
        return list(dict.fromkeys(serving.spellings_of_wide(wide, self._schemes, self._notes, self._config) + experts))

    def _cache_scheme(self) -> Json:
        """Engines find the fp8 dialect's scales by their names alone."""
        is_declared = self._dialect is compressed_tensors and (self._schemes or self._cache.was_declared)
        return self._cache.settings() if is_declared else {}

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

    def _weight(self, module: str, q: QArray, input_scale: Tensor | np.generic | None) -> Tensors:
        if input_scale is not None:
            input_scale = np.asarray(input_scale).astype(F32)
            if input_scale.size != 1 or not 0 < input_scale.item() < np.inf:
                raise ValueError(f"{module}.input_scale is {input_scale}, but must be one positive number")
        self._schemes[module] = Scheme(q.format, input_scale is not None, self._notes.act_formats.get(module))
        return {f"{module}.{part}": value for part, value in self._dialect.stored(q, input_scale).items()}

    def _plain(self, name: str, value: object) -> Tensors:
        if not isinstance(value, jax.Array | np.ndarray | np.generic):
            raise TypeError(f"{name} is a {type(value).__name__}; pass a JAX or NumPy array, or a QArray")
        if name.endswith(".weight") and value.ndim == 2:
            self._unquantized.append(name.removesuffix(".weight"))
        if value.ndim == 3 and (place := stack_of(name)):
            self._unquantized_experts.append(place[0])
        if value.dtype in FP8_DTYPES and value.ndim > 1:
            self._bare_codes.append(name)
        self._cache.note(name, value := np.asarray(value))
        return {name: value}
