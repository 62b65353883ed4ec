"""Converts the linear layers of a Flax NNX model."""

import functools
from collections.abc import Hashable, Iterable
from typing import TypeGuard, TypeVar, cast

import jax
from flax import nnx

from jaxq import training
from jaxq.checkpoint.notes import Notes
from jaxq.formats.format import Format, get_format
from jaxq.formats.qarray import QArray
from jaxq.formats.rotation import RotatedArray
from jaxq.nnx.layers.kernels import FlaxLayer, is_plain_product, matrices_shape, of_each_matrix
from jaxq.nnx.layers.packed import PackedGeneral, PackedLayer, PackedLinear
from jaxq.nnx.layers.rotated import RotatedLinear
from jaxq.nnx.layers.trained import TRAINED, TrainedLayer
from jaxq.ops.quantize import quantize
from jaxq.plan import Formats, Weight, make_plan
from jaxq.training import Recipe

Model = TypeVar("Model", bound=nnx.Module)


def train_model(model: Model, recipe: str | Recipe, *, skip: Iterable[str] = ("lm_head",), seed: int = 0) -> Model:
    """Makes each `nnx.Linear`, `LinearGeneral` and `Einsum` jaxq's, in place, and returns the model.

    Its parameters stay the same.

    Args:
        model: Subclasses of those, which may do more, are left alone.
        recipe: A name or a `Recipe`. With a history, call `advance` after each update.
        skip: Modules to leave, with all that they hold: whole parts of a dotted name, or globs of them.
        seed: For stochastic rounding.
    """
    recipe = training.get_recipe(recipe)
    for number, (layer, _) in enumerate(_layers(model, recipe.weight, skip)):
        layer.__class__ = TRAINED.get(type(layer), type(layer))  # type: ignore[assignment]
        assert isinstance(layer, TrainedLayer)
        layer._adopt(recipe, jax.random.fold_in(jax.random.key(seed), number))
    return model


def advance(model: nnx.Module) -> None:
    """Ends a step of delayed scaling. With any other recipe it does nothing."""
    training.advance([each._state for _, each in nnx.iter_graph(model) if isinstance(each, TrainedLayer)])


def quantize_model(
    model: Model, format: Formats, *, act_format: str | Format | None = None, skip: Iterable[str] = ("lm_head",)
) -> Model:
    """Packs the layers that `train_model` would convert, in place, and returns the model. On an error nothing changes.

    A layer that was trained in this format keeps the weight that it was trained with. `skip` is `train_model`'s.
    `format` may be a mapping from patterns to formats or None, in which the first match wins.
    """
    act_format = None if act_format is None else get_format(act_format)

    def rounded(layer: FlaxLayer, format: Format) -> QArray:
        if isinstance(layer, TrainedLayer) and layer.recipe.weight == format:
            return layer.quantized_weight()
        return of_each_matrix(functools.partial(quantize, format=format), layer)

    layers, wrapped = _layers(model, format, skip), _wrapped(model)
    for layer, weight in [(layer, rounded(layer, own)) for layer, own in layers if layer not in wrapped]:
        pack(layer, weight, act_format)
    return model


def pack(layer: FlaxLayer, weight: QArray, act_format: Format | None) -> None:
    """In place, so that whatever refers to the layer sees the new one."""
    is_linear = isinstance(layer, nnx.Linear)
    packed = (PackedLinear if is_linear else PackedGeneral)(layer, weight, act_format)  # type: ignore[arg-type]
    layer.__class__ = type(packed)  # type: ignore[assignment]
    vars(layer).clear()
    vars(layer).update(vars(packed))


def export(model: nnx.Module) -> dict[str, jax.Array | QArray]:
    """The parameters by dotted name, for `jaxq.save` and `load`. A converted layer has a rounded "weight", [out, in].

    A `RotatedLinear` has the fields of its `RotatedArray` instead.
    """
    wrapped = _wrapped(model)
    layers = {
        name: each
        for name, each in modules_of(model).items()
        if isinstance(each, PackedLayer) or (isinstance(each, TrainedLayer) and each not in wrapped)
    }
    weights = {joined(name, "weight"): each.quantized_weight() for name, each in layers.items()}
    others = {name: each[...] for name, each in exported_variables(model, layers).items()}
    act_formats = {
        name: format
        for name, each in layers.items()
        if (format := each.recipe.activation if isinstance(each, TrainedLayer) else each.act_format)
    }
    return Notes(act_formats, is_trained=True).on(weights | others)


def exported_variables(model: nnx.Module, rounded: Iterable[str]) -> dict[str, nnx.Variable[jax.Array]]:
    """What an export holds as it is, beside the weights of the `rounded` layers."""
    kernels = {joined(name, "kernel") for name in rounded}
    state = nnx.to_flat_state(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)))
    variables = {name: each for path, each in state if (name := name_of(path)) not in kernels}
    for name, each in modules_of(model).items():
        if isinstance(each, RotatedLinear):
            variables |= {joined(name, field): getattr(each, field) for field in RotatedArray._fields}
    return variables


def modules_of(model: nnx.Module) -> dict[str, nnx.Module]:
    return {name_of(path): each for path, each in nnx.iter_graph(model) if isinstance(each, nnx.Module)}


def is_convertible(module: object) -> TypeGuard[FlaxLayer]:
    return type(module) in (*TRAINED, *TRAINED.values()) and is_plain_product(cast(FlaxLayer, module))


def _layers(model: nnx.Module, format: Formats, skip: Iterable[str]) -> list[tuple[FlaxLayer, Format]]:
    """Those that the plan converts. It always gets a `skip`, so that a router stays as release 0.1 converted it."""
    modules = modules_of(model)
    weights = [_weight(name, each) if is_convertible(each) else Weight(name, (), 0) for name, each in modules.items()]
    patterns = [skip] if isinstance(skip, str) else list(skip)
    plan = make_plan(weights, format, skip=patterns)
    layers = [
        (cast(FlaxLayer, modules[name]), own)
        for name, own in plan.formats.items()
        if isinstance(modules[name], nnx.Linear) or plan[name].weight.shape[-1] % own.codes_per_byte == 0
    ]
    if not layers:
        raise ValueError(
            f"{type(model).__name__} holds no nnx.Linear, LinearGeneral or Einsum to convert outside skip={patterns}"
        )
    return sorted(layers, key=lambda each: not isinstance(each[0], nnx.Linear))  # A seed gives those the same keys.


def _wrapped(model: nnx.Module) -> set[nnx.Module]:
    """Modules whose kernel another one rescales before each call, so that it must stay a parameter."""
    wrappers = (each for _, each in nnx.iter_graph(model) if isinstance(each, nnx.WeightNorm | nnx.SpectralNorm))
    return {each for wrapper in wrappers for _, each in nnx.iter_graph(wrapper) if isinstance(each, nnx.Module)}


def _weight(name: str, layer: FlaxLayer) -> Weight:
    return Weight(name, matrices_shape(layer), layer.kernel.dtype.itemsize, is_product=True)


def name_of(path: tuple[Hashable, ...]) -> str:
    return ".".join(map(str, path))


def joined(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name
