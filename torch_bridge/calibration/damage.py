"""`measure_damage`."""

import contextlib
import functools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from torch_bridge.calibration import batches as inputs
from torch_bridge.calibration.lockstep import positional
from torch_bridge.nn.linear import QuantizedLinear
from torch_bridge.nn.packed_experts import PackedExperts
from torch_bridge.nn.rotated import RotatedLinear
from torch_bridge.runtime.typing import PyTree


def measure_damage(
    model: nn.Module, quantized: nn.Module, batches: Iterable[inputs.Batch], *, seed: int = 0
) -> dict[str, float]:
    """Estimates how much each converted module harms a model's predictions, to find those that need more bits.

    The estimate is of the second order, from one backward pass for each batch: half the squared product of each row's
    error with the gradient there, for labels that are drawn from the model's own predictions.

    Args:
        model: The original. It returns logits, or something that has `logits`.
        quantized: A converted copy.
        batches: As `quantize_model` takes them.
        seed: For the labels.

    Returns:
        By each converted module's name, the KL divergence of a prediction that rounding it alone would cause.

    Example:
        ```python
        import copy

        model = torch.nn.Sequential(torch.nn.Linear(32, 8))
        quantized = torch_bridge.quantize_model(copy.deepcopy(model), "nvfp4")
        damage = torch_bridge.measure_damage(model, quantized, [torch.randn(4, 32)])
        ```
    """
    kinds = QuantizedLinear, PackedExperts, RotatedLinear
    layers = {name: each for name, each in quantized.named_modules() if isinstance(each, kinds)}
    if any(isinstance(model.get_submodule(name), kinds) for name in layers):
        raise RuntimeError("model is converted too; quantize_model works in place, so give that a deep copy")
    damage, predictions, random = dict.fromkeys(layers, 0.0), 0, torch.Generator().manual_seed(seed)
    probes: list[tuple[str, Tensor]] = []

    def add_probe(name: str, module: nn.Module, args: PyTree, kwargs: PyTree, result: Tensor) -> Tensor:
        """The derivative in a probe is that in the direction of a row's error."""
        with torch.no_grad():
            error = layers[name](*positional(module, *args, **kwargs)) - result
        probes.append((name, result.new_zeros((*result.shape[:-1], 1), requires_grad=True)))
        return result + probes[-1][1] * error

    with contextlib.ExitStack() as hooks, inputs.evaluating(model), torch.inference_mode(False), torch.enable_grad():
        for name in layers:
            hook = functools.partial(add_probe, name)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook, with_kwargs=True))
        for batch in inputs.listed(batches) if layers else ():
            result = inputs.call(model, batch)
            if not isinstance(logits := getattr(result, "logits", result), Tensor):
                raise RuntimeError(f"the model returns a {type(result).__name__}, but damage is measured on logits")
            scores = logits.reshape(-1, logits.shape[-1]).float().log_softmax(-1)
            chosen = scores.gather(
                1, scores.detach().exp().cpu().multinomial(1, generator=random).to(scores.device)
            ).sum()
            slopes = torch.autograd.grad(chosen, [probe for _, probe in probes], materialize_grads=True)
            for (name, _), slope in zip(probes, slopes, strict=True):
                damage[name] += slope.float().square().sum().item() / 2
            predictions += len(scores)
            probes.clear()
    return {name: total / predictions for name, total in damage.items()}
