"""GPTQ for a decoder, and the damage that rounding does to each of its modules. Projections must not be fused."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jaxq.calibration import Fitting, fit
from jaxq.checkpoint.conversion import apply_plan
from jaxq.checkpoint.reader import Checkpoint
from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
from jaxq.models.assembly import Assembly
from jaxq.models.config import Config
from jaxq.models.decoder import Decoder, layer_name, run_layer
from jaxq.models.layers import Layer, Linear, Mixture
from jaxq.ops.experts import moe_slots
from jaxq.plan import Plan, fused_with


def by_search(_names: list[str], w: jax.Array | np.ndarray, format: Format, scale: float | None) -> QArray:
    """A `Quantizer`."""
    return fit(w, format, scale=scale)


class Gptq:
    """Fits each weight on inputs that have passed through the modules already packed.

    Attributes:
        tensors: The checkpoint after the plan, once `run` has ended.
        fitted: Its packed weights alone.
        amaxes: The largest input of each packed projection.
    """

    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        self._checkpoint, self._plan, self._fitting = checkpoint, plan, Fitting()
        self.tensors = apply_plan(plan, checkpoint, lambda _: None, self._quantize)
        self.fitted: dict[str, QArray] = {}
        self.amaxes: dict[str, float] = {}
        self._hessian_of: Callable[[str], jax.Array | np.ndarray | None] = lambda _: None

    def run(self, model: Decoder, batches: Sequence[np.ndarray], progress: Callable[[int, int], None]) -> Self:
        """Memory holds one layer's inputs for all batches."""
        assembly = Assembly(model.config, self._checkpoint, self.tensors, F32, fuses=False)
        inputs = [model.embed(each) for each in batches]
        with self._fitting:
            for number, layer in enumerate(model.layers):
                self._fit_layer(model.config, layer_name(number), layer, inputs)
                packed = assembly.layer(number)  # Its experts are fitted as they are read.
                inputs = [run_layer(packed, model.config, x, model.config.rope.from_start(x))[0] for x in inputs]
                progress(number + 1, len(model.layers))
        self._hessian_of = lambda _: None
        return self

    def _fit_layer(self, config: Config, prefix: str, layer: Layer, inputs: Sequence[jax.Array]) -> None:
        names = {f"{prefix}.{name}.weight": name for name in layer.modules()}
        for name, own in names.items():
            module = layer.modules()[own]
            if isinstance(module, Mixture):
                rows = (_input_of(config, own, layer, x) for x in inputs)
                self._hessian_of = functools.partial(_mixture_hessian, _slots(config, module, rows))
            elif name in self._plan.formats:
                if name == fused_with(name, self._plan.formats)[0]:  # The others of its group have the same input.
                    hessian, amax = _summed_moments(_input_of(config, own, layer, x) for x in inputs)
                self._hessian_of, self.amaxes[f"{prefix}.{own}"] = {name: hessian}.get, amax
                layer = layer.with_modules({own: dataclasses.replace(module, weight=cast(QArray, self.tensors[name]))})

    def _quantize(self, names: list[str], w: jax.Array | np.ndarray, format: Format, scale: float | None) -> QArray:
        if (name := names[0]) not in self.fitted:
            self.fitted[name] = self._fitting.fit(name, w, format, hessian=self._hessian_of(name), scale=scale)
        return self.fitted[name]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _input_of(config: Config, name: str, layer: Layer, x: jax.Array) -> jax.Array:
    """The rest of the layer is never computed."""
    seen = []

    def record(rows: jax.Array) -> jax.Array:
        seen.append(rows)
        return jnp.zeros(())

    layer.with_modules({name: dataclasses.replace(layer.modules()[name], adapters=(Partial(record),))})(
        config, x, config.rope.from_start(x)
    )
    return seen[0].reshape(-1, seen[0].shape[-1])


def _summed_moments(batches: Iterable[jax.Array]) -> tuple[jax.Array, float]:
    """`x.T @ x` and the largest magnitude. Reading the latter waits for each batch, so their moments never pile up."""
    hessian, amax = jnp.zeros((), F32), 0.0
    for moments, own in map(_moments, batches):
        hessian, amax = hessian + moments, float(jnp.maximum(amax, own))
    return hessian, amax


@jax.jit
def _moments(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.matmul(rows.T, rows, precision="highest"), jnp.abs(rows).max()


def _slots(config: Config, mixture: Mixture, batches: Iterable[jax.Array]) -> list[np.ndarray]:
    """Each token's input, experts and weights, and what each of those experts' `down` is given."""

    def of_batch(x: jax.Array) -> tuple[jax.Array, ...]:
        ids, weights = mixture.route(config, x)
        return x, ids, weights, moe_slots(x, mixture.experts, ids, weights)[0]

    return [np.concatenate(each) for each in zip(*map(of_batch, batches), strict=True)]


def _mixture_hessian(all_slots: Sequence[np.ndarray], name: str) -> np.ndarray:
    """A token counts by its routing weight, as its error will. In NumPy, since each expert has its own shape."""
    (x, ids, weights, hidden), (*_, expert, projection, _) = all_slots, name.split(".")
    if not expert.isdecimal():  # The router, which sees every token.
        return x.T @ x
    tokens, slots = np.nonzero(ids == int(expert))
    rows = (hidden[tokens, slots] if projection == "down_proj" else x[tokens]) * weights[tokens, slots, None]
    return rows.T @ rows


def measure_damage(
    model: Decoder, rounded: Mapping[str, Linear | Mixture], batches: Sequence[np.ndarray]
) -> dict[str, float]:
    """For each of the `rounded` modules, the KL divergence of each prediction that it alone would cause.

    It is a second-order estimate: half the squared product of each row's error with the gradient there, for labels
    that are drawn from the model's own predictions.
    """
    originals, error = model.modules(), functools.partial(_scaled_error, model.config)

    def log_likelihood(probes: dict[str, jax.Array], tokens: np.ndarray, key: jax.Array) -> jax.Array:
        adapters = {name: Partial(error, originals[name], rounded[name], probe) for name, probe in probes.items()}
        return _of_own_labels(model.with_adapters(adapters)(tokens), key)

    damage, predictions = dict.fromkeys(rounded, 0.0), sum(each.size for each in batches)
    for number, tokens in enumerate(batches if rounded else ()):
        probes = dict.fromkeys(rounded, jnp.zeros((*tokens.shape, 1), F32))
        for name, slopes in jax.grad(log_likelihood)(probes, tokens, jax.random.key(number)).items():
            damage[name] += float(np.square(np.asarray(slopes)).sum()) / (2 * predictions)
    return damage


def _scaled_error(
    config: Config, original: Linear | Mixture, rounded: Linear | Mixture, probe: jax.Array, x: jax.Array
) -> jax.Array:
    """The derivative in a probe is that in the direction of a row's error."""
    x = lax.stop_gradient(x)
    want, got = (
        each(x) if isinstance(each, Linear) else each(config, x, jnp.zeros_like(x)) for each in (original, rounded)
    )
    return probe * (got - want)


@jax.jit
def _of_own_labels(logits: jax.Array, key: jax.Array) -> jax.Array:
    scores = jax.nn.log_softmax(logits)
    return jnp.take_along_axis(scores, jax.random.categorical(key, logits)[..., None], -1).sum()
