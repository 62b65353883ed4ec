"""Calibrates a language model for `convert` and `eval`."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

import jaxq
from jaxq.cli.console import UsageError
from jaxq.cli.language_model.protocol import Batches, LanguageModel, module_of
from jaxq.cli.tokenizer import Tokenizer
from jaxq.formats.dtypes import E2M1, F32, largest
from jaxq.plan import Plan

_SEQUENCES, _LENGTH, _IN_A_BATCH, _BATCHES_FOR_DAMAGE = 64, 256, 8, 2
_MOST_ERROR = 0.75  # Over the weight's norm. Another weight's codes would be off by more than all of it.


def batches_for(checkpoint: jaxq.Checkpoint, model: LanguageModel, text: str | None, seed: int) -> Batches:
    """Windows from all over the text or, without one, the model's own."""
    length = min(_LENGTH, model.context or _LENGTH)
    if text is None:
        chosen = model.sample(_SEQUENCES, length, seed)
    else:
        if len(ids := Tokenizer(checkpoint).encode(text)) < _LENGTH:
            raise UsageError(
                f"the text to calibrate on has {len(ids)} tokens; give at least {_LENGTH}, and better 16,000"
            )
        whole = np.reshape(ids[: len(ids) // length * length], (-1, length))
        chosen = whole[np.sort(np.random.default_rng(seed).permutation(len(whole))[:_SEQUENCES])]
    return [chosen[start : start + _IN_A_BATCH] for start in range(0, len(chosen), _IN_A_BATCH)]


def within_budget(plan: Plan, model: LanguageModel, batches: Batches, bits: float) -> Plan:
    damage = model.damage(model.quantized(plan), batches[:_BATCHES_FOR_DAMAGE])
    members: dict[str, list[str]] = {}
    for name in plan.formats:
        module = module_of(plan[name].weight)
        members.setdefault(module if module in damage else module.rpartition(".")[0], []).append(name)
    shares = {name: damage[each] / len(names) for each, names in members.items() if each in damage for name in names}
    return jaxq.calibration.spend_bits(plan, shares, bits)


class Fitted(NamedTuple):
    """A model's state after GPTQ. Any static scales are FP8's."""

    tensors: Mapping[str, object]

    def weight(
        self, names: list[str], w: jax.Array | np.ndarray, format: jaxq.Format, scale: float | None
    ) -> jaxq.QArray:
        """A `Quantizer`. The names must not be trusted to mean the same values in the model and in the files."""
        for q in map(self.tensors.get, names):
            if isinstance(q, jaxq.QArray) and (q.shape, q.format) == (w.shape, format):
                values = np.asarray(w).astype(F32)
                if np.linalg.norm(jaxq.dequantize(q, F32) - values) <= _MOST_ERROR * np.linalg.norm(values):
                    return q
        message = "some weights in the files are not the language model's, so only their scales are searched"
        warnings.warn(message, jaxq.calibration.FallbackWarning, stacklevel=1)
        return jaxq.calibration.fit(w, format, scale=scale)

    def input_scales(self, plan: Plan) -> dict[str, np.ndarray]:
        scales = {}
        for name, format in plan.formats.items():
            if (scale := self.tensors.get(f"{module_of(plan[name].weight)}.input_scale")) is None:
                raise UsageError(
                    f"{name} has no static scale, as experts and unused layers have none; skip it, or leave out "
                    "--activations static"
                )
            divisor = np.float32(largest(E2M1) if format.two_level else 1)
            scales[name.removesuffix("weight") + "input_scale"] = np.asarray(scale) / divisor
        return scales
