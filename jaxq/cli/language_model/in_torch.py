"""A `LanguageModel` on transformers."""

import copy
import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Self

import accelerate
import jax
import numpy as np
import torch
import transformers

import jaxq
import torch_bridge
from jaxq.cli.console import UsageError, reporting
from jaxq.cli.language_model.protocol import MOST_OF_A_GPU, Batches, Method, Rounding, module_of, size_in_f32
from jaxq.plan import Plan
from torch_bridge.calibration.batches import Batch


@dataclasses.dataclass(frozen=True)
class TorchModel:
    model: transformers.PreTrainedModel
    cache_format: str | None = None

    @classmethod
    def load(cls, checkpoint: jaxq.Checkpoint) -> Self:
        """On the GPU if both frameworks have one and it has the room."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        device = fastest_device()
        fits = device == "cpu" or size_in_f32(checkpoint) <= MOST_OF_A_GPU * torch.cuda.mem_get_info()[0]
        model = torch_bridge.load_model(checkpoint.folder, dtype=torch.float32, device=device if fits else "cpu")
        if model.config.is_encoder_decoder or not model.can_generate():
            raise UsageError(
                f"{checkpoint.folder} holds a {type(model).__name__}, which is not a causal language model"
            )
        return cls(model)

    @property
    def device(self) -> str:
        return self.model.device.type

    @property
    def context(self) -> int | None:
        return getattr(self.model.config, "max_position_embeddings", None)

    @torch.no_grad()
    def logits(self, tokens: np.ndarray) -> jax.Array:
        ids = torch.tensor(tokens[None], device=self.model.device)
        if self.cache_format is None:
            return torch_bridge.to_jax(self.model(ids, use_cache=False).logits[0])
        cache = torch_bridge.PackedCache(self.model.config, self.cache_format)
        name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        logits = self.model(ids, use_cache=True, **{name: cache}).logits
        if not cache.get_seq_length():
            raise UsageError(f"{type(self.model).__name__} keeps no keys and values; leave --cache out")
        return torch_bridge.to_jax(logits[0])

    def sample(self, sequences: int, length: int, seed: int) -> np.ndarray:
        with reporting("Sampling text") as progress:
            batches = torch_bridge.sample_batches(
                self.model, sequences=sequences, length=length, seed=seed, progress=progress
            )
        return np.concatenate([each["input_ids"].cpu() for each in batches])

    def quantized(self, formats: jaxq.Format | Plan, method: Method = None) -> Self:
        calibration = method if method is None or isinstance(method, str) else self._inputs(method)
        with reporting("Rounding") as progress:
            own = _formats_in_model(formats) if isinstance(formats, Plan) else formats
            return type(self)(
                torch_bridge.quantize_model(self._copy(), own, calibration=calibration, progress=progress)
            )

    def rotated(self) -> Self:
        return type(self)(torch_bridge.rotate_model(self._copy()))

    def with_cache(self, format: str) -> Self:
        return dataclasses.replace(self, cache_format=format)

    def with_attention(self, format: str) -> Self:
        model, implementation = self._copy(), f"jaxq_{format}"
        model.set_attn_implementation(implementation)
        if model.config._attn_implementation != implementation:
            raise UsageError(
                f"transformers cannot replace the attention of {type(model).__name__}; leave --attention out"
            )
        return type(self)(model)

    def fitted(self, plan: Plan, batches: Batches, is_static: bool) -> Mapping[str, object]:
        inputs = self._inputs(batches)
        if (device := fastest_device()) != self.device:  # Each layer goes there in its turn.
            accelerate.cpu_offload(self.model, torch.device(device))
        with reporting("Calibrating") as progress:
            torch_bridge.quantize_model(
                self.model,
                _formats_in_model(plan),
                act_format="fp8" if is_static else None,
                calibration=inputs,
                static_activations=is_static,
                progress=progress,
            )
        return torch_bridge.export(self.model)

    def damage(self, quantized: Self, batches: Batches) -> dict[str, float]:
        return torch_bridge.measure_damage(self.model, quantized.model, self._inputs(batches))

    @torch.no_grad()
    def roundings(self, quantized: Self) -> dict[str, Rounding]:
        roundings = {}
        for name, layer in quantized.model.named_modules():
            if isinstance(layer, torch_bridge.QuantizedLinear | torch_bridge.RotatedLinear):
                weight = torch_bridge.linear_weight(self.model.get_submodule(name))
                assert weight is not None
                roundings[name] = _rounding(layer, [(weight, layer.weight)])
            elif isinstance(layer, torch_bridge.PackedExperts):
                pairs = zip(self.model.get_submodule(name).parameters(), layer.decoded().parameters(), strict=True)
                roundings[name] = _rounding(layer, [pair for pair in pairs if pair[0].ndim == 3])
        return roundings

    def _copy(self) -> transformers.PreTrainedModel:
        """It shares the parameters."""
        return copy.deepcopy(self.model, {id(parameter): parameter for parameter in self.model.parameters()})

    def _inputs(self, batches: Batches) -> list[Batch]:
        return [{"input_ids": torch.tensor(each, device=self.model.device), "use_cache": False} for each in batches]


def fastest_device() -> str:
    try:
        torch_bridge.to_jax(torch.zeros(1, device="cuda" if torch.cuda.is_available() else "meta"))
    except RuntimeError:
        return "cpu"
    return "cuda"


def _formats_in_model(plan: Plan) -> dict[str, jaxq.Format]:
    return {module_of(plan[name].weight): format for name, format in plan.formats.items()}


def _rounding(layer: torch.nn.Module, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> Rounding:
    """`pairs` has each weight beside its rounded values."""
    packed = [each() for each in layer.modules() if isinstance(each, torch_bridge.PackedWeight)]
    packed += [layer.quantized_weight()] if isinstance(layer, torch_bridge.RotatedLinear) else []
    return Rounding(
        sum(math.prod(q.shape) for q in packed),
        sum(q.nbytes for q in packed),
        sum(weight.square().sum().item() for weight, _ in pairs),
        sum((rounded - weight).square().sum().item() for weight, rounded in pairs),
    )
