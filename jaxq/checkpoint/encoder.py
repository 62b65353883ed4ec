"""Turns a model's tensors into a dialect's."""

from collections.abc import Iterator, Mapping

import jax
import numpy as np

from jaxq.checkpoint import notes, serving
from jaxq.checkpoint.dialects import WRITERS, compressed_tensors
from jaxq.checkpoint.entries import Scheme, Tensor, all_finite
from jaxq.checkpoint.fusion import share_global_scale
from jaxq.checkpoint.location import Json
from jaxq.formats.dtypes import F32, FP8_DTYPES
from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
from jaxq.plan import fused_with, stack_of
from jaxq.plan.architectures import architecture_of

Tensors = dict[str, np.ndarray]


class Encoder:
    """It remembers what the config must say of the tensors that it has seen."""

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
            raise TypeError(
                f"{name} is a {type(value).__name__}; pass a JAX or NumPy array, or a QArray, "
                "as torch_bridge.export gives for a torch model"
            )
        if name.endswith(".weight") and value.ndim == 2:
            self._unquantized.append(name.removesuffix(".weight"))
        if value.ndim == 3 and (place := stack_of(name)):
            self._unquantized_experts.append(place[0])
        if value.dtype in FP8_DTYPES and value.ndim > 1:
            self._bare_codes.append(name)
        self._cache.note(name, value := np.asarray(value))
        return {name: value}
