"""Measures a quantized language model against its original."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

import jaxq
import torch_bridge
from jaxq.cli.calibration import sharing_parameters
from jaxq.cli.console import reporting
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
    name: str
    model: PreTrainedModel
    size_bytes: int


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


@torch.no_grad()
def measure(
    first: Candidate, others: Iterable[Candidate], windows: Sequence[torch.Tensor], advance: Callable[[], None]
) -> list[Quality]:
    """The first one's perplexity, and how the others compare with it. `advance` is called after each window."""

    def predict(model: PreTrainedModel, window: torch.Tensor) -> torch.Tensor:
        log_probabilities = model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        advance()
        return log_probabilities

    originals = [predict(first.model, window) for window in windows]
    own = _compare(originals, originals, windows)
    result = Quality(first.name, first.size_bytes, *own)
    results = [
        result if first.name == "original" else dataclasses.replace(result, kl=math.nan, top1_agreement=math.nan)
    ]
    for name, model, size in others:
        figures = _compare((predict(model, window) for window in windows), originals, windows)
        batch = {"input_ids": windows[0][None, :_TOKENS_FOR_DAMAGE], "use_cache": False}
        damage = torch_bridge.measure_damage(first.model, model, [batch])
        results.append(Quality(name, size, *figures, *_weight_errors(first.model, model, damage)))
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
