"""Measures a quantized language model against its original."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from jaxq.cli.language_model.protocol import LanguageModel, Method, Rounding

_WORST_LAYERS, _TOKENS_FOR_DAMAGE = 3, 512


@dataclasses.dataclass(frozen=True)
class Layer:
    """`kl` estimates what rounding it alone would cost."""

    name: str
    sqnr_db: float
    kl: float


@dataclasses.dataclass(frozen=True)
class Quality:
    """`kl` is KL(original || this). Figures that need an original are NaN without one."""

    format: str
    size_bytes: int
    perplexity: float
    kl: float
    top1_agreement: float
    weight_sqnr_db: float = math.nan
    worst_layers: tuple[Layer, ...] = ()


class Candidate(NamedTuple):
    """A model to measure.

    Attributes:
        size_bytes: That of the checkpoint.
        stored_itemsize: If its weights were packed after loading, the bytes that each value has there.
        has_own_weights: False if only its attention differs from another's.
    """

    name: str
    model: LanguageModel
    size_bytes: int
    stored_itemsize: int | None = None
    has_own_weights: bool = True


def as_stored(checkpoint: jaxq.Checkpoint, model: LanguageModel, unquantized_name: str = "original") -> Candidate:
    name = "+".join(each.name for each in checkpoint.formats) or unquantized_name
    return Candidate(name, model, sum(entry.nbytes for entry in checkpoint.entries.values()))


def in_format(
    checkpoint: jaxq.Checkpoint, model: LanguageModel, name: str, format: jaxq.Format | None, method: Method
) -> Candidate:
    """A quantized copy, or without a format a rotated one."""
    itemsize = max(checkpoint.entries.values(), key=lambda entry: entry.nbytes).dtype.itemsize
    quantized = model.rotated() if format is None else model.quantized(format, method)
    return Candidate(name, quantized, as_stored(checkpoint, model).size_bytes, itemsize)


def with_cache(candidate: Candidate, format: str) -> Candidate:
    return _changed(candidate, f"{format} cache", candidate.model.with_cache(format))


def with_attention(candidate: Candidate, format: str) -> Candidate:
    return _changed(candidate, f"{format} attention", candidate.model.with_attention(format))


def _changed(candidate: Candidate, change: str, model: LanguageModel) -> Candidate:
    name = change if candidate.name == "original" else f"{candidate.name}, {change}"
    return candidate._replace(name=name, model=model, has_own_weights=False)


def measure(
    first: Candidate, others: Iterable[Candidate], windows: Sequence[np.ndarray], advance: Callable[[], None]
) -> list[Quality]:
    """The first one's perplexity, and how the others compare with it. `advance` is called after each window."""

    def predict(candidate: Candidate, window: np.ndarray) -> jax.Array:
        logits = candidate.model.logits(window).block_until_ready()
        advance()
        return logits

    originals = [predict(first, window) for window in windows]
    result = Quality(first.name, first.size_bytes, *_compare(originals, originals, windows))
    results = [
        result if first.name == "original" else dataclasses.replace(result, kl=math.nan, top1_agreement=math.nan)
    ]
    for other in others:
        figures = _compare((predict(other, window) for window in windows), originals, windows)
        result = Quality(other.name, other.size_bytes, *figures)
        results.append(_with_weight_errors(result, first.model, other, windows[0]) if other.has_own_weights else result)
    return results


def _compare(
    predictions: Iterable[jax.Array], originals: Sequence[jax.Array], windows: Sequence[np.ndarray]
) -> tuple[float, float, float]:
    """Perplexity, KL and top-1 agreement, over every prediction."""
    positions = [np.asarray(_at_each_position(*each)) for each in zip(predictions, originals, windows, strict=True)]
    loss, kl, agreement = np.concatenate(positions, 1).mean(1, np.float64)
    with np.errstate(over="ignore"):
        return float(np.exp(loss)), float(kl), float(agreement)


@jax.jit
def _at_each_position(logits: jax.Array, original_logits: jax.Array, tokens: jax.Array) -> jax.Array:
    predicted, original = jax.nn.log_softmax(logits[:-1]), jax.nn.log_softmax(original_logits[:-1])
    loss = -jnp.take_along_axis(predicted, tokens[1:, None], 1)[:, 0]
    kl = ((original - predicted) * jnp.exp(original)).sum(1)
    return jnp.stack([loss, kl, (predicted.argmax(1) == original.argmax(1)).astype(kl.dtype)])


def _with_weight_errors(result: Quality, original: LanguageModel, candidate: Candidate, window: np.ndarray) -> Quality:
    """The SQNR of all quantized weights together, the layers with the most damage, and the size once packed."""
    if not (roundings := original.roundings(candidate.model)):
        return result
    damage = original.damage(candidate.model, [window[None, :_TOKENS_FOR_DAMAGE]])
    layers = sorted(
        (Layer(name, _decibels([each]), damage[name]) for name, each in roundings.items()), key=lambda each: -each.kl
    )
    itemsize = candidate.stored_itemsize
    saved = sum(itemsize * each.values - each.nbytes for each in roundings.values()) if itemsize else 0
    return dataclasses.replace(
        result,
        size_bytes=result.size_bytes - saved,
        weight_sqnr_db=_decibels(roundings.values()),
        worst_layers=tuple(layers[:_WORST_LAYERS]),
    )


def _decibels(roundings: Collection[Rounding]) -> float:
    signal, noise = sum(each.signal for each in roundings), sum(each.noise for each in roundings)
    return math.inf if noise == 0 else 10 * math.log10(signal / noise)
