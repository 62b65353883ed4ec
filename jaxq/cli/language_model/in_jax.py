"""A `LanguageModel` on `jaxq.models`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from jaxq.checkpoint.conversion import apply_plan, to_nearest
from jaxq.checkpoint.entries import Tensor
from jaxq.cli.console import reporting, track
from jaxq.cli.language_model.protocol import Batches, Method, Rounding
from jaxq.formats.dtypes import E4M3, F32, largest
from jaxq.formats.typing import PyTree
from jaxq.models import calibration
from jaxq.models.assembly import Assembly
from jaxq.models.layers import Linear, Mixture
from jaxq.models.loading import config_of
from jaxq.plan import Plan


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RotatedLinear(Linear):
    """Its weight is a `RotatedArray`."""

    def product(self, x: jax.Array, residual: jax.Array | None, dtype: np.dtype | None) -> jax.Array:
        weight: PyTree = self.weight
        y = jaxq.rotated_linear(x, weight, self.bias, out_dtype=dtype)
        return y if residual is None else y + residual


@dataclasses.dataclass(frozen=True)
class DecoderModel:
    """Its projections are not fused, so that each has its own figures."""

    checkpoint: jaxq.Checkpoint
    decoder: jaxq.models.Decoder
    cache_format: str | None = None

    @classmethod
    def load(cls, checkpoint: jaxq.Checkpoint, tensors: Mapping[str, Tensor] | None = None) -> Self:
        return cls(
            checkpoint, Assembly(config_of(checkpoint), checkpoint, tensors or checkpoint, F32, fuses=False).decoder()
        )

    @property
    def device(self) -> str:
        return jax.default_backend()

    @property
    def context(self) -> int:
        return self.decoder.config.context

    def logits(self, tokens: np.ndarray) -> jax.Array:
        caches = self.decoder.empty_caches(1, len(tokens), self.cache_format) if self.cache_format else ()
        return self.decoder.extend(caches, tokens[None])[0][0]

    def sample(self, sequences: int, length: int, seed: int) -> np.ndarray:
        first = np.random.default_rng(seed).integers(len(self.decoder.embedding), size=(sequences, 1))
        options = jaxq.models.generation.Options(key=seed, end_tokens=(), capacity=length, chunk=1)
        columns = jaxq.models.stream(self.decoder, first, length - 1, temperature=1.0, **options)
        return np.stack([first[:, 0], *(next(columns) for _ in track(range(length - 1), "Sampling text"))], 1)

    def quantized(self, formats: jaxq.Format | Plan, method: Method = None) -> Self:
        plan = formats if isinstance(formats, Plan) else jaxq.plan_weights(self.checkpoint, formats)
        if method is None or isinstance(method, str):
            tensors = apply_plan(plan, self.checkpoint, lambda _: None, calibration.by_search if method else to_nearest)
            return self.load(self.checkpoint, tensors)
        return self.load(self.checkpoint, self._gptq(plan, method).tensors)

    def rotated(self) -> Self:
        def rotate(module: Linear | Mixture) -> Linear | Mixture:
            if isinstance(module, Mixture):
                return module
            given: PyTree = module.weight
            weight: PyTree = jaxq.quantize_rotated(given)
            return RotatedLinear(module.name, weight, module.bias)

        modules = {name: rotate(each) for name, each in self.decoder.modules().items()}
        return dataclasses.replace(self, decoder=self.decoder.with_modules(modules))

    def with_cache(self, format: str) -> Self:
        return dataclasses.replace(self, cache_format=format)

    def with_attention(self, format: str) -> Self:
        config = dataclasses.replace(self.decoder.config, attention_format=format)
        return dataclasses.replace(self, decoder=dataclasses.replace(self.decoder, config=config))

    def fitted(self, plan: Plan, batches: Batches, is_static: bool) -> Mapping[str, object]:
        gptq = self._gptq(plan, batches)
        scales = {f"{name}.input_scale": np.float32(amax / largest(E4M3)) for name, amax in gptq.amaxes.items()}
        return gptq.fitted | (scales if is_static else {})

    def damage(self, quantized: Self, batches: Batches) -> dict[str, float]:
        return calibration.measure_damage(self.decoder, quantized._packed(), batches)

    def roundings(self, quantized: Self) -> dict[str, Rounding]:
        originals, roundings = self.decoder.modules(), {}
        for name, module in quantized._packed().items():
            wide, packed = _weights(originals[name]), _weights(module)
            signal, noise = np.array(list(map(_powers, wide, packed))).sum(0).tolist()
            roundings[name] = Rounding(
                sum(math.prod(each.shape) for each in wide), sum(each.nbytes for each in packed), signal, noise
            )
        return roundings

    def _gptq(self, plan: Plan, batches: Batches) -> calibration.Gptq:
        with reporting("Calibrating") as progress:
            return calibration.Gptq(self.checkpoint, plan).run(self.decoder, batches, progress)

    def _packed(self) -> dict[str, Linear | Mixture]:
        modules = self.decoder.modules().items()
        return {name: each for name, each in modules if not all(isinstance(w, jax.Array) for w in _weights(each))}


def _weights(module: Linear | Mixture) -> list[PyTree]:
    return [module.weight] if isinstance(module, Linear) else [module.experts.gate_up, module.experts.down]


@jax.jit
def _powers(weight: jax.Array, rounded: PyTree) -> jax.Array:
    """Of the signal and of the noise."""
    if not isinstance(rounded, jax.Array):
        rounded = (jaxq.dequantize if isinstance(rounded, jaxq.QArray) else jaxq.dequantize_rotated)(rounded, F32)
    return jnp.stack([jnp.square(weight).sum(), jnp.square(rounded - weight).sum()])
