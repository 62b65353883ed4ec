"""Measures a quantized language model against its original."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

import jaxq
import torch_bridge
from jaxq.cli.calibration import sharing_parameters
from jaxq.cli.console import UsageError, reporting
from torch_bridge.calibration.batches import Batch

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
    """With a `cache_format`, its keys and values pass through such a cache."""

    name: str
    model: PreTrainedModel
    size_bytes: int
    cache_format: str | None = None

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.cache_format is None:
            return self.model(tokens, use_cache=False).logits
        cache = torch_bridge.PackedCache(self.model.config, self.cache_format)
        name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        logits = self.model(tokens, use_cache=True, **{name: cache}).logits
        if not cache.get_seq_length():
            raise UsageError(f"{type(self.model).__name__} keeps no keys and values; leave --cache out")
        return logits


def as_stored(checkpoint: jaxq.Checkpoint, model: PreTrainedModel, unquantized_name: str = "original") -> Candidate:
    return Candidate(
        "+".join(each.name for each in checkpoint.formats) or unquantized_name,
        model,
        sum(entry.nbytes for entry in checkpoint.entries.values()),
    )


def in_format(
    checkpoint: jaxq.Checkpoint,
    model: PreTrainedModel,
    name: str,
    format: jaxq.Format | None,
    calibration: list[Batch] | str | None,
) -> Candidate:
    """A quantized copy, or without a format a rotated one. In its size, what is not quantized counts as stored."""
    if format is None:
        quantized = torch_bridge.rotate_model(sharing_parameters(model))
    else:
        with reporting(f"Rounding to {name}") as progress:
            quantized = torch_bridge.quantize_model(
                sharing_parameters(model), format, calibration=calibration, progress=progress
            )
    itemsize = max(checkpoint.entries.values(), key=lambda entry: entry.nbytes).dtype.itemsize
    weights = [module() for module in quantized.modules() if isinstance(module, torch_bridge.PackedWeight)]
    weights += [each.quantized_weight() for each in quantized.modules() if isinstance(each, torch_bridge.RotatedLinear)]
    saved = sum(itemsize * math.prod(q.shape) - q.nbytes for q in weights)
    return Candidate(name, quantized, as_stored(checkpoint, model).size_bytes - saved)


def with_cache(candidate: Candidate, format: str) -> Candidate:
    """The model's own attention reads it, so nothing else is rounded."""
    return candidate._replace(name=_named(candidate, f"{format} cache"), cache_format=format)


def with_attention(candidate: Candidate, format: str) -> Candidate:
    model, implementation = sharing_parameters(candidate.model), f"jaxq_{format}"
    model.set_attn_implementation(implementation)
    if model.config._attn_implementation != implementation:
        raise UsageError(f"transformers cannot replace the attention of {type(model).__name__}; leave --attention out")
    return candidate._replace(name=_named(candidate, f"{format} attention"), model=model)


def _named(candidate: Candidate, change: str) -> str:
    return change if candidate.name == "original" else f"{candidate.name}, {change}"


@torch.no_grad()
def measure(
    first: Candidate, others: Iterable[Candidate], windows: Sequence[torch.Tensor], advance: Callable[[], None]
) -> list[Quality]:
    """The first one's perplexity, and how the others compare with it. `advance` is called after each window."""

    def predict(candidate: Candidate, window: torch.Tensor) -> torch.Tensor:
        log_probabilities = candidate.logits(window[None])[0, :-1].log_softmax(-1)
        advance()
        return log_probabilities

    originals = [predict(first, window) for window in windows]
    own = _compare(originals, originals, windows)
    result = Quality(first.name, first.size_bytes, *own)
    results = [
        result if first.name == "original" else dataclasses.replace(result, kl=math.nan, top1_agreement=math.nan)
    ]
    for other in others:
        figures = _compare((predict(other, window) for window in windows), originals, windows)
        if other.cache_format or other.model.config._attn_implementation.startswith("jaxq"):
            results.append(Quality(other.name, other.size_bytes, *figures))
            continue
        batch = {"input_ids": windows[0][None, :_TOKENS_FOR_DAMAGE], "use_cache": False}
        damage = torch_bridge.measure_damage(first.model, other.model, [batch])
        results.append(
            Quality(other.name, other.size_bytes, *figures, *_weight_errors(first.model, other.model, damage))
        )
    return results


def _compare(
    predictions: Iterable[torch.Tensor], originals: Sequence[torch.Tensor], windows: Sequence[torch.Tensor]
) -> tuple[float, float, float]:
    """Perplexity, KL and top-1 agreement, over every prediction."""
    positions = []
    for predicted, original, window in zip(predictions, originals, windows, strict=True):
        loss = -predicted.gather(1, window[1:, None])[:, 0]
        kl = (original - predicted).mul_(original.exp()).sum(1)
        positions.append(torch.stack([loss, kl, predicted.argmax(1) == original.argmax(1)]))
    loss, kl, agreement = torch.cat(positions, 1).double().mean(1)
    return loss.exp().item(), kl.item(), agreement.item()


def _weight_errors(
    model: PreTrainedModel, quantized: PreTrainedModel, damage: dict[str, float]
) -> tuple[float, tuple[Layer, ...]]:
    """The SQNR of all quantized weights together, and the layers with the most damage."""
    powers = {}
    for name, layer in quantized.named_modules():
        if isinstance(layer, torch_bridge.QuantizedLinear | torch_bridge.RotatedLinear):
            weight = torch_bridge.linear_weight(model.get_submodule(name))
            assert weight is not None
            powers[name] = _powers(weight, layer.weight)
        elif isinstance(layer, torch_bridge.PackedExperts):
            original = model.get_submodule(name)
            pairs = zip(original.parameters(), layer.decoded().parameters(), strict=True)
            powers[name] = torch.stack([_powers(stack, rounded) for stack, rounded in pairs if stack.ndim == 3]).sum(0)

    if not powers:
        return math.nan, ()

    def decibels(power: torch.Tensor) -> float:
        return float("inf") if power[1] == 0 else 10 * (power[0] / power[1]).log10().item()

    layers = sorted((Layer(name, decibels(powers[name]), damage[name]) for name in powers), key=lambda layer: -layer.kl)
    return decibels(torch.stack(list(powers.values())).sum(0)), tuple(layers[:_WORST_LAYERS])


def _powers(weight: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
    """Of the signal and of the noise."""
    return torch.stack([weight.square().sum(), (rounded - weight).square().sum()]).double()
