"""Converts a whole model."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from torch import nn

import jaxq
from torch_bridge.calibration.batches import Batch, Progress, listed, sample_batches
from torch_bridge.calibration.fitting import Fitter
from torch_bridge.huggingface.registration import outermost_models
from torch_bridge.nn import fsdp, gathering, offloading, replacement, stacks, training_experts
from torch_bridge.nn.export import Exported, in_jax, state_of
from torch_bridge.nn.packing import Packer, naming, quantized_linear
from torch_bridge.nn.rotated import RotatedLinear
from torch_bridge.nn.survey import linear_weight, weights_of
from torch_bridge.nn.training import Training, mark_shard, training_linear
from torch_bridge.runtime import private
from torch_bridge.runtime.program import as_runtime_errors

Model = TypeVar("Model", bound=nn.Module)


def plan_model(model: nn.Module, format: jaxq.plan.Formats, *, skip: Iterable[str] | None = None) -> jaxq.plan.Plan:
    """Tells what `quantize_model` would do with these arguments, and changes nothing.

    The model may be on the meta device.

    Returns:
        A `Plan`. Print it for a table of the formats, the bytes saved, and why each wide weight stays so.

    Example:
        ```python
        print(torch_bridge.plan_model(torch.nn.Sequential(torch.nn.Linear(32, 8)), "nvfp4"))
        ```
    """
    _require_module(model)
    with as_runtime_errors():
        return jaxq.plan.make_plan(weights_of(model), format, skip=skip)


def quantize_model(
    model: Model,
    format: jaxq.plan.Formats,
    *,
    act_format: str | jaxq.Format | None = None,
    skip: Iterable[str] | None = None,
    calibration: Iterable[Batch] | str | None = None,
    static_activations: bool = False,
    progress: Progress | None = None,
) -> Model:
    """Packs the weights of a model's linear layers and experts, in place. On an error nothing changes.

    Args:
        model: Its `nn.Linear`s and transformers' `Conv1D`s become `QuantizedLinear`s, and transformers' stacked experts
            become `PackedExperts`. Subclasses, which may do more, are left. A layer that was trained in this format
            keeps the weight that it was trained with.
        format: A name, a `Format`, or a mapping from patterns to either or to None, in which the first match wins.
        act_format: Quantizes each layer's input too.
        skip: Modules to leave, with all that they hold: whole parts of a dotted name, or globs of them. They replace
            the default, which leaves heads and routers.
        calibration: Up to 256 batches of typical inputs, for GPTQ: each a tensor, a tuple of arguments, or a dict of
            keywords. "gptq" takes `sample_batches(model)`, and "search" only searches scales, which needs no data.
        static_activations: Fixes each linear layer's scale for `act_format`, from its largest input in the batches.
        progress: In a calibration, is called with the number of modules that are done, and their total.

    Returns:
        The same model.

    Example:
        ```python
        model = torch.nn.Sequential(torch.nn.Linear(32, 8))
        y = torch_bridge.quantize_model(model, "nvfp4")(torch.randn(4, 32))
        ```
    """
    with as_runtime_errors():
        act_format = None if act_format is None else jaxq.get_format(act_format)
    plan, spared = _plan(model, format, skip)
    _refuse_shards(model, plan)
    if static_activations and not (act_format and act_format.has_outer_scale and calibration not in (None, "search")):
        raise RuntimeError("static_activations needs batches for calibration, and an act_format of fp8 or nvfp4")
    if calibration is None:
        packer = Packer(plan)
        packer.add_model(model)
        layers = packer.layers(model, act_format)
    else:
        layers = Fitter(plan, model, _batches(model, calibration)).fitted_layers(
            act_format, static_activations, progress
        )
    replacement.replace(model, layers)
    for name, own_format in spared.items():
        convert = functools.partial(quantized_linear, format=own_format, act_format=act_format)
        replacement.accept_state(model, name, "packed.codes", convert)
    if models := outermost_models(model):
        from torch_bridge.huggingface.quantizer import adopt  # It needs transformers.

        for each in models:
            adopt(each)
    return model


def rotate_model(model: Model, *, seed: int = 0, skip: Iterable[str] | None = None) -> Model:
    """Replaces a model's linear layers with `RotatedLinear`s, whose weights and inputs are in 4 bits, in place.

    Args:
        model: Its experts and norms stay as they are. Tied layers each get their own codes.
        seed: That of the rotations.
        skip: As for `quantize_model`.

    Returns:
        The same model.

    Example:
        ```python
        model = torch_bridge.rotate_model(torch.nn.Sequential(torch.nn.Linear(32, 8)))
        ```
    """
    plan, spared = _plan(model, "mxfp4", skip, lambda _: "stacked experts")
    _refuse_shards(model, plan)
    _convert_linear_layers(model, functools.partial(rotated_linear, seed=seed), plan, spared, "codes")
    return model


def train_model(
    model: Model, recipe: str | jaxq.training.Recipe, *, skip: Iterable[str] | None = None, fp8_gather: bool = True
) -> Model:
    """Has a model's linear layers and experts train in a narrow format, in place. Its parameters stay the same.

    Args:
        model: Its linear layers become `TrainingLinear`s. transformers' stacked experts become `TrainingExperts`, in a
            recipe that `jaxq.training.moe` takes. `fully_shard` may come before or after.
        recipe: One of `jaxq.training.recipe_names()`, or a `Recipe`. If it has a history, call `advance` after each
            update.
        skip: As for `quantize_model`.
        fp8_gather: Whether `fully_shard` gathers weights as FP8, in the recipes where that is exact.

    Returns:
        The same model.

    Example:
        ```python
        model = torch_bridge.train_model(torch.nn.Sequential(torch.nn.Linear(32, 16)), "fp8")
        model(torch.randn(8, 32)).sum().backward()
        ```
    """
    with as_runtime_errors():
        recipe = jaxq.training.get_recipe(recipe)
    whole_plan, spared = _plan(model, recipe.weight, skip, functools.partial(_objection_to_training, model, recipe))
    plan = jaxq.plan.Plan(step for step in whole_plan.values() if not step.weight.stacking)
    _refuse_foreign_shards(model, plan)
    convert = functools.partial(training_linear, recipe=recipe)
    names = _convert_linear_layers(model, convert, plan, spared, "scaling" if recipe.history else None)
    _train_experts(model, whole_plan, recipe)
    _choose_gathers(model, set(_layers(model, plan).values()), fp8_gather and gathering.suits(recipe))
    if recipe.history:  # The first rank's amaxes must not overwrite the others' in the middle of a step.
        private.spare_from_broadcasts(model, [f"{name}.scaling" for name in names])
    return model


def export(model: nn.Module) -> dict[str, Exported]:
    """Gathers a model's state on the CPU, for `jaxq.save`. Every rank of a sharded model must call it.

    Returns:
        The tensors by name. A converted layer's weight is a `QArray` of `[out, in]`, exactly as its forward pass sees
        it. Packed experts come as each one's matrices, and a `RotatedLinear` as the fields of its `RotatedArray`. The
        weights carry `jaxq.Notes`, such as the activations' formats.

    Example:
        ```python
        model = torch_bridge.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 8)), "nvfp4")
        jaxq.save(torch_bridge.export(model), "packed")
        ```
    """
    tensors, notes = state_of(model := private.unwrapped(model))
    if model in outermost_models(model):
        from torch_bridge.huggingface.saving import with_stored_experts  # It needs transformers.

        tensors, notes = with_stored_experts(model, tensors, notes)
    return notes.on({name: in_jax(value) for name, value in tensors.items()})


def rotated_linear(layer: nn.Module, seed: int) -> RotatedLinear:
    with offloading.onloaded(layer):
        weight = linear_weight(layer)
        assert weight is not None
        return RotatedLinear(weight, dict(layer.named_parameters()).get("bias"), seed=seed)


def _batches(model: nn.Module, calibration: Iterable[Batch] | str) -> list[Batch]:
    if not isinstance(calibration, str):
        return listed(calibration)
    if calibration not in ("search", "gptq"):
        raise RuntimeError(f"calibration is {calibration!r}; pass batches of inputs, 'search' or 'gptq'")
    return list(sample_batches(model)) if calibration == "gptq" else []


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass an nn.Module, such as from_pretrained returns")


def _plan(
    model: nn.Module,
    format: jaxq.plan.Formats,
    skip: Iterable[str] | None,
    objection: Callable[[nn.Module], str | None] = lambda _: None,
) -> tuple[jaxq.plan.Plan, dict[str, jaxq.Format]]:
    """And the linear layers that only the default leaves, each with the format that it would get otherwise.

    `objection` tells why a module of stacked experts must stay as it is.
    """
    _require_module(model)
    fsdp.reshard(model)
    weights = [
        dataclasses.replace(each, obstacle=objection(model.get_submodule(each.name.rpartition(".")[0])))
        if each.stacking
        else each
        for each in weights_of(model)
    ]
    skip = skip if skip is None or isinstance(skip, str) else list(skip)
    with as_runtime_errors():
        plan = jaxq.plan.make_plan(weights, format, skip=skip)
        has_default = skip is None and isinstance(format, str | jaxq.Format)
        widest = jaxq.plan.make_plan(weights, format, skip="lm_head") if has_default else plan
    if not widest.formats and isinstance(format, Mapping) and any(each.is_product for each in weights):
        raise RuntimeError(f"nothing in {type(model).__name__} would be quantized:\n{plan}")
    if not widest.formats:
        skipped = ["lm_head"] if skip is None else skip
        raise RuntimeError(
            f"{type(model).__name__} holds no nn.Linear to convert outside skip={skipped!r}; "
            "a lone layer needs an nn.Sequential, and a packed one cannot be converted again"
        )
    if wide := [step for step in plan.values() if step.weight.obstacle and jaxq.plan.stack_of(step.weight.name)]:
        logging.getLogger("jaxq").warning(
            "%s and the like are left as they are: %s", wide[0].weight.name, wide[0].reason
        )
    if not plan.formats:  # All that it holds is a head, say, so that must be what is meant.
        return widest, {}
    return plan, {plan[name].weight.module: each for name, each in widest.formats.items() if not plan[name].format}


def _objection_to_training(model: nn.Module, recipe: jaxq.training.Recipe, experts: nn.Module) -> str | None:
    if any(map(fsdp.is_sharded, experts.parameters())) and experts not in fsdp.sharded_modules(model):
        return f"they are sharded, but not by a fully_shard within this {type(model).__name__}"
    return training_experts.objection(experts, recipe)


def _train_experts(model: nn.Module, plan: jaxq.plan.Plan, recipe: jaxq.training.Recipe) -> None:
    counts = collections.Counter(name.rpartition(".")[0] for name in plan.formats if plan[name].weight.stacking)
    if halves := [name for name, count in counts.items() if count < len(stacks.STACKS)]:
        reason = "one of their projections is skipped, and all of them have one recipe"
        logging.getLogger("jaxq").warning("%s and the like are left as they are: %s", halves[0], reason)
    for name in counts.keys() - halves:
        training_experts.train_experts(model.get_submodule(name), recipe, stacks.top_k_of(model, name))


def _layers(model: nn.Module, plan: jaxq.plan.Plan) -> dict[str, nn.Module]:
    return {name: model.get_submodule(name) for name in (each.rpartition(".")[0] for each in plan.formats)}


def _sharded_layers(model: nn.Module, plan: jaxq.plan.Plan) -> dict[str, nn.Module]:
    return {
        name: layer for name, layer in _layers(model, plan).items() if any(map(fsdp.is_sharded, layer.parameters()))
    }


def _refuse_shards(model: nn.Module, plan: jaxq.plan.Plan) -> None:
    if names := list(_sharded_layers(model, plan)):
        raise RuntimeError(f"{names[0]} is sharded, and only whole weights can be packed; pack an unsharded model")


def _refuse_foreign_shards(model: nn.Module, plan: jaxq.plan.Plan) -> None:
    own = fsdp.sharded_modules(model)
    if names := [name for name, layer in _sharded_layers(model, plan).items() if layer not in own]:
        raise RuntimeError(
            f"{names[0]} is sharded, but not by a fully_shard within this {type(model).__name__}; "
            "convert the module that fully_shard was given, and skip tensor-parallel layers"
        )


def _choose_gathers(model: nn.Module, layers: Collection[nn.Module], as_fp8: bool) -> None:
    """A tied weight stays wide, since its other module may round it otherwise, or not at all."""
    owners = collections.Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    for layer in layers:
        assert isinstance(layer, Training)
        layer.gathers_fp8 = as_fp8 and owners[id(layer.weight)] == 1
        mark_shard(layer)
    private.forget_gathers(fsdp.units_of(model), layers)


def _convert_linear_layers(
    model: nn.Module,
    convert: replacement.Converter,
    plan: jaxq.plan.Plan,
    spared: Collection[str],
    state_key: str | None,
) -> list[str]:
    """Returns the names of those that are converted, or may be when a state with `state_key` is loaded."""
    layers = _layers(model, plan)
    converted: dict[nn.Module, nn.Module] = {}
    for name, layer in layers.items():
        with naming(f"{name}.weight"):
            converted[layer] = convert(layer)
    replacement.replace(model, {name: converted[layer] for name, layer in layers.items()})
    if state_key:
        for name in spared:
            replacement.accept_state(model, name, state_key, convert)
    return [*layers, *spared]
