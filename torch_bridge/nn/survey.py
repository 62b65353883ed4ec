"""Tells the plan what a module tree holds."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import nn

import jaxq
from torch_bridge.nn import fsdp, stacks
from torch_bridge.nn.linear import is_conv1d
from torch_bridge.nn.training import TrainingLinear

Weight = jaxq.plan.Weight

_PLAIN_SUBCLASSES = ("FalconLinear",)


def linear_weight(module: nn.Module) -> torch.Tensor | None:
    """Returns the weight of a layer that `quantize_model` can convert, as `[out, in]`, and None for any other module.

    Example:
        ```python
        assert torch_bridge.linear_weight(torch.nn.Linear(32, 8)).shape == (8, 32)
        assert torch_bridge.linear_weight(torch.nn.Embedding(8, 32)) is None
        ```
    """
    if isinstance(module, TrainingLinear):
        return module.matrix()
    if "weight" not in dict(module.named_parameters(recurse=False)):  # A hook, such as spectral_norm's, computes it.
        return None
    kind = fsdp.own_class(module)
    if kind is nn.Linear or (isinstance(module, nn.Linear) and kind.__name__ in _PLAIN_SUBCLASSES):
        return module.get_parameter("weight")
    return module.get_parameter("weight").T if is_conv1d(module) else None


def weights_of(model: nn.Module) -> list[Weight]:
    """Each parameter, and each module without one as a weight with no axes, since a pattern may name it."""
    heads = _heads(model)
    embeddings = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    weights, seen = [], set()
    for name, module in model.named_modules(remove_duplicate=False):
        role = "a head" if module in heads else None
        for weight, parameter in _own_weights(name, module):
            if weight.is_product and not weight.stacking:
                tie = "tied to an embedding" if id(parameter) in embeddings else None
                weight = dataclasses.replace(weight, role=role or tie or _role_in_a_mixture(model, name, weight))
            # A shared parameter takes its bytes once.
            weights.append(dataclasses.replace(weight, is_shared=id(parameter) in seen))
            seen.add(id(parameter))
        weights.append(Weight(name, (), 0))
    return weights


def _own_weights(name: str, module: nn.Module) -> Iterator[tuple[Weight, nn.Parameter]]:
    stacking = stacks.stacking_of(module) if name and hasattr(module, stacks.GATE_UP) else None
    for own_name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        shape = () if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
        weight = Weight(f"{name}.{own_name}".lstrip("."), shape, parameter.element_size())
        if stacking and own_name in stacks.STACKS:
            weight = dataclasses.replace(weight, is_product=True, stacking=stacking)
        elif name and own_name == "weight" and (matrix := linear_weight(module)) is not None:
            weight = dataclasses.replace(weight, is_product=True, is_transposed=matrix is not parameter)
        else:
            weight = dataclasses.replace(weight, obstacle=_obstacle(module, parameter, own_name))
        yield weight, parameter


def _obstacle(module: nn.Module, parameter: nn.Parameter, name: str) -> str:
    kind = type(module).__name__
    if isinstance(module, nn.Embedding):
        return "an embedding"
    if name.endswith("bias"):
        return "a bias"
    if "Router" in kind:
        return "a router"
    if isinstance(module, nn.Linear):
        return f"a {kind} may do more than an nn.Linear"
    if "Experts" in kind and parameter.ndim == 3:
        return f"a {kind} is not a plain stack of gated experts"
    return f"a {kind} is not a linear layer"


def _heads(model: nn.Module) -> set[nn.Module]:
    """As each transformers model in it names its own."""
    models = [each for each in model.modules() if hasattr(type(each), "get_output_embeddings")]
    heads = (each.get_output_embeddings() for each in models)  # type: ignore[operator]
    return {module for head in heads if isinstance(head, nn.Module) for module in head.modules()}


def _role_in_a_mixture(model: nn.Module, name: str, weight: Weight) -> str | None:
    """A layer beside stacked experts, with an output for each of them, is their router whatever it is called."""
    experts = getattr(model.get_submodule(name.rpartition(".")[0]), "experts", None)
    stack = getattr(experts, stacks.DOWN, None)
    return "a router" if isinstance(stack, torch.Tensor) and len(stack) == weight.matrices[1] else None
