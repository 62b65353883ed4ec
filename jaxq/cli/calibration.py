"""Calibrates a language model for `convert` and `eval`."""

import copy
import re
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import accelerate
import jax
import numpy as np
import torch
from transformers import PreTrainedModel

import jaxq
import torch_bridge
from jaxq.cli import language_model
from jaxq.cli.console import UsageError, reporting
from jaxq.formats.dtypes import E2M1, F32, largest
from jaxq.plan import Plan, Weight
from torch_bridge.calibration.batches import Batch

_SEQUENCES, _LENGTH, _IN_A_BATCH, _BATCHES_FOR_DAMAGE = 64, 256, 8, 2
_MOST_ERROR = 0.75  # Over the weight's norm. Another weight's codes would be off by more than all of it.


def batches_for(checkpoint: jaxq.Checkpoint, model: PreTrainedModel, text: str | None, seed: int) -> list[Batch]:
    """Windows from all over the text or, without one, the model's own."""
    if text is None:
        with reporting("Sampling text") as progress:
            return [
                *torch_bridge.sample_batches(model, sequences=_SEQUENCES, length=_LENGTH, seed=seed, progress=progress)
            ]
    windows = language_model.windows(checkpoint, model, text, len(text.encode()), _LENGTH)
    if (count := sum(map(len, windows))) < _LENGTH:
        raise UsageError(f"the text to calibrate on has {count} tokens; give at least {_LENGTH}, and better 16,000")
    whole = torch.stack([each for each in windows if len(each) == len(windows[0])])
    chosen = whole[np.sort(np.random.default_rng(seed).permutation(len(whole))[:_SEQUENCES])]
    return [{"input_ids": each, "use_cache": False} for each in chosen.split(_IN_A_BATCH)]


def sharing_parameters(model: PreTrainedModel) -> PreTrainedModel:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def within_budget(plan: Plan, model: PreTrainedModel, batches: list[Batch], bits: float) -> Plan:
    rounded = torch_bridge.quantize_model(sharing_parameters(model), _formats_in_model(plan))
    damage = torch_bridge.measure_damage(model, rounded, batches[:_BATCHES_FOR_DAMAGE])
    members: dict[str, list[str]] = {}
    for name in plan.formats:
        module = _in_model(plan[name].weight)
        members.setdefault(module if module in damage else module.rpartition(".")[0], []).append(name)
    shares = {name: damage[each] / len(names) for each, names in members.items() if each in damage for name in names}
    return jaxq.calibration.spend_bits(plan, shares, bits)


class Fitted(NamedTuple):
    """A model's state after GPTQ. Any static scales are FP8's."""

    tensors: Mapping[str, object]

    @classmethod
    def of(cls, plan: Plan, model: PreTrainedModel, batches: list[Batch], is_static: bool) -> "Fitted":
        if (device := language_model.fastest_device()) != model.device.type:  # Each layer goes there in its turn.
            accelerate.cpu_offload(model, torch.device(device))
        with reporting("Calibrating") as progress:
            torch_bridge.quantize_model(
                model,
                _formats_in_model(plan),
                act_format="fp8" if is_static else None,
                calibration=batches,
                static_activations=is_static,
                progress=progress,
            )
        return cls(torch_bridge.export(model))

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
            if (scale := self.tensors.get(f"{_in_model(plan[name].weight)}.input_scale")) is None:
                raise UsageError(
                    f"{name} has no static scale, as experts and unused layers have none; skip it, or leave out "
                    "--activations static"
                )
            divisor = np.float32(largest(E2M1) if format.two_level else 1)
            scales[name.removesuffix("weight") + "input_scale"] = np.asarray(scale) / divisor
        return scales


def _formats_in_model(plan: Plan) -> dict[str, jaxq.Format]:
    return {_in_model(plan[name].weight): format for name, format in plan.formats.items()}


def _in_model(weight: Weight) -> str:
    """Its module's name there. The model stacks its experts."""
    return re.sub(r"(?<=\.experts)\.\d+(?=\.\w+$)", "", (*weight.aliases, weight.module)[0])
