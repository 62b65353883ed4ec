"""Converts the linear layers of a Flax NNX model."""

import functools
from collections.abc import Hashable, Iterable
from typing import TypeVar, cast

import jax
from flax import nnx

from jaxq import training
from jaxq.checkpoint.notes import Notes
from jaxq.formats.format import Format, get_format
from jaxq.formats.qarray import QArray
from jaxq.nnx.layers import Linear, PackedLinear, RotatedLinear, is_convertible, of_each_kernel
from jaxq.ops.quantize import quantize
from jaxq.plan import Formats, Weight, make_plan
from jaxq.training import Recipe

Model = TypeVar("Model", bound=nnx.Module)


def train_model(model: Model, recipe: str | Recipe, *, skip: Iterable[str] = ("lm_head",), seed: int = 0) -> Model:
    """Makes each `nnx.Linear` a `jaxq.nnx.Linear`, in place, and returns the model. Its parameters stay the same.

    Args:
        model: Subclasses of `nnx.Linear`, which may do more, are left alone.
        recipe: A name or a `Recipe`. With a history, call `advance` after each update.
        skip: Modules to leave, with all that they hold: whole parts of a dotted name, or globs of them.
        seed: For stochastic rounding.
    """
    recipe = training.get_recipe(recipe)
    layers = {name: layer for name, (layer, _) in _layers(model, recipe.weight, skip).items()}
    for name, layer in layers.items():
        if layer.kernel.ndim > 2 and (recipe.history or recipe.stochastic):
            raise ValueError(f"{name} is a stack of layers, which cannot share one state or key; use another recipe")
    for number, layer in enumerate(layers.values()):
        layer.__class__ = Linear
        assert isinstance(layer, Linear)
        layer._adopt(recipe, jax.random.fold_in(jax.random.key(seed), number))
    return model


def advance(model: nnx.Module) -> None:
    """Ends a step of delayed scaling. With any other recipe it does nothing."""
    training.advance([each.scaling for _, each in nnx.iter_graph(model) if isinstance(each, Linear)])


def quantize_model(
    model: Model, format: Formats, *, act_format: str | Format | None = None, skip: Iterable[str] = ("lm_head",)
) -> Model:
    """Makes each linear layer a `PackedLinear`, in place, and returns the model. On an error nothing changes.

    A layer that was trained in this format keeps the weight that it was trained with. `skip` is `train_model`'s.
    `format` may be a mapping from patterns to formats or None, in which the first match wins.
    """
    act_format = None if act_format is None else get_format(act_format)

    def packed(layer: nnx.Linear, format: Format) -> PackedLinear:
        if isinstance(layer, Linear) and layer.recipe.weight == format:
            return PackedLinear(layer, layer.quantized_weight(), act_format)
        return PackedLinear(layer, of_each_kernel(functools.partial(quantize, format=format), layer), act_format)

    for layer, replacement in [(layer, packed(layer, own)) for layer, own in _layers(model, format, skip).values()]:
        # So that whatever refers to the layer sees the new one.
        layer.__class__ = PackedLinear  # type: ignore[assignment]
        vars(layer).clear()
        vars(layer).update(vars(replacement))
    return model


def export(model: nnx.Module) -> dict[str, jax.Array | QArray]:
    """The parameters by dotted name, for `jaxq.save`. A converted layer has a rounded "weight", [out, in].

    A `RotatedLinear` has the fields of its `RotatedArray` instead.
    """
    layers = {path: each for path, each in nnx.iter_graph(model) if isinstance(each, Linear | PackedLinear)}
    tensors = {(*path, "weight"): each.quantized_weight() for path, each in layers.items()}
    for path, each in nnx.to_flat_state(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat))):
        if path[-1] != "kernel" or path[:-1] not in layers:
            tensors[path] = each[...]
    for path, each in nnx.iter_graph(model):
        if isinstance(each, RotatedLinear):
            tensors |= {(*path, field): part for field, part in each.quantized_weight()._asdict().items()}
    act_formats = {
        _name(path): format
        for path, each in layers.items()
        if (format := each.recipe.activation if isinstance(each, Linear) else each.act_format)
    }
    return Notes(act_formats, is_trained=True).on({_name(path): value for path, value in tensors.items()})


def _layers(model: nnx.Module, format: Formats, skip: Iterable[str]) -> dict[str, tuple[nnx.Linear, Format]]:
    """Those that the plan converts. It always gets a `skip`: NNX has no hook by which an older state could load."""
    modules = {_name(path): each for path, each in nnx.iter_graph(model) if isinstance(each, nnx.Module)}
    weights = [
        Weight(name, each.kernel.shape, each.kernel.dtype.itemsize, is_product=True, is_transposed=True)
        if is_convertible(each)
        else Weight(name, (), 0)
        for name, each in modules.items()
    ]
    patterns = [skip] if isinstance(skip, str) else list(skip)
    formats = make_plan(weights, format, skip=patterns).formats
    if not formats:
        raise ValueError(f"{type(model).__name__} holds no nnx.Linear to convert outside skip={patterns}")
    return {name: (cast(nnx.Linear, modules[name]), each) for name, each in formats.items()}


def _name(path: tuple[Hashable, ...]) -> str:
    return ".".join(map(str, path))
