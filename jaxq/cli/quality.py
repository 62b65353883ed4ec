"""Measures a quantized language model against its original."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

import jaxq
import torch_bridge
from jaxq.cli.console import UsageError

_WORST_LAYERS = 3


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    sqnr_db: float


@dataclasses.dataclass(frozen=True)
class Quality:
    """`kl` is KL(original || this). In `size_bytes`, what is not quantized counts in its stored type."""

    format: str
    size_bytes: int
    perplexity: float
    kl: float
    top1_agreement: float
    weight_sqnr_db: float = float("inf")
    worst_layers: tuple[Layer, ...] = ()


@torch.inference_mode()
def measure(
    model: Any, windows: Sequence[torch.Tensor], formats: Sequence[jaxq.Format], advance: Callable[[], None]
) -> list[Quality]:
    """The original's quality and then each format's. `advance` is called after each window."""
    stored_bytes = {name: parameter.nbytes for name, parameter in model.named_parameters()}
    model.float()

    def predict(network: Any, window: torch.Tensor) -> torch.Tensor:
        log_probabilities = network(window[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        advance()
        return log_probabilities

    originals = [predict(model, window) for window in windows]
    results = [Quality("original", sum(stored_bytes.values()), *_compare(originals, originals, windows))]
    for format in formats:
        quantized = _quantized_copy(model, format)
        size = sum(stored_bytes.get(name, 0) for name, _ in quantized.named_parameters())
        size += sum(module().nbytes for module in quantized.modules() if isinstance(module, torch_bridge.PackedWeight))
        figures = _compare((predict(quantized, window) for window in windows), originals, windows)
        results.append(Quality(format.name, size, *figures, *_weight_errors(model, quantized)))
    return results


def _quantized_copy(model: Any, format: jaxq.Format) -> Any:
    sharing_parameters = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    head = [name for name, module in model.named_modules() if module is model.get_output_embeddings()]
    try:
        return torch_bridge.quantize_model(sharing_parameters, format, skip=head)
    except RuntimeError as error:
        raise UsageError(str(error)) from error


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


def _weight_errors(model: Any, quantized: Any) -> tuple[float, tuple[Layer, ...]]:
    """The SQNR of all quantized weights together, and the layers with the lowest."""
    powers = {}
    for name, layer in quantized.named_modules():
        if isinstance(layer, torch_bridge.QuantizedLinear):
            weight = torch_bridge.linear_weight(model.get_submodule(name))
            assert weight is not None
            powers[name] = torch.stack([weight.square().sum(), (layer.weight - weight).square().sum()]).double()

    def decibels(power: torch.Tensor) -> float:
        return float("inf") if power[1] == 0 else 10 * (power[0] / power[1]).log10().item()

    layers = sorted((Layer(name, decibels(power)) for name, power in powers.items()), key=lambda layer: layer.sqnr_db)
    return decibels(torch.stack(list(powers.values())).sum(0)), tuple(layers[:_WORST_LAYERS])
