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
    """Converts a Flax NNX model in place, so that its linear layers train in a recipe. Its parameters stay the same.

    Each `nnx.Linear`, `nnx.LinearGeneral` and `nnx.Einsum` becomes jaxq's layer of that name. Subclasses of those,
    which may do more, are left alone.

    Args:
        model: Any module that holds such layers.
        recipe: A name or a `Recipe`. If it has a history, call `advance` after each update.
        skip: Modules to leave, with all that they hold: whole parts of a dotted name, or globs of them.
        seed: For stochastic rounding.

    Returns:
        The same model.

    Example:
        ```python
        from flax import nnx

        model = jaxq.nnx.train_model(nnx.Sequential(nnx.Linear(32, 16, rngs=nnx.Rngs(0))), "fp8")
        gradients = nnx.grad(lambda model: model(jnp.ones((8, 32))).sum())(model)
        ```
    """
    recipe = training.get_recipe(recipe)
    for number, (layer, _) in enumerate(_layers(model, recipe.weight, skip)):
        layer.__class__ = TRAINED.get(type(layer), type(layer))  # type: ignore[assignment]
        assert isinstance(layer, TrainedLayer)
        layer._adopt(recipe, jax.random.fold_in(jax.random.key(seed), number))
    return model


def advance(model: nnx.Module) -> None:
    """Ends a step of delayed scaling, so that the next step's scales take this one's magnitudes into account.

    Call it after each update of the parameters. With a recipe that has no history, it does nothing.

    Example:
        ```python
        from flax import nnx

        layer = jaxq.nnx.Linear(32, 16, recipe="fp8_delayed", rngs=nnx.Rngs(0))
        gradients = nnx.grad(lambda layer: layer(jnp.ones((8, 32))).sum())(layer)
        jaxq.nnx.advance(layer)
        ```
    """
    training.advance([each._state for _, each in nnx.iter_graph(model) if isinstance(each, TrainedLayer)])


def quantize_model(
    model: Model, format: Formats, *, act_format: str | Format | None = None, skip: Iterable[str] = ("lm_head",)
) -> Model:
    """Packs the weights of a Flax NNX model's linear layers in place, for inference. On an error nothing changes.

    It takes the layers that `train_model` would convert. One that was trained in this format keeps the rounded weight
    that it was trained with.

    Args:
        model: Any module that holds such layers.
        format: A name, a `Format`, or a mapping from patterns to either or to None, in which the first match wins.
        act_format: Quantizes each packed layer's input too.
        skip: Modules to leave, with all that they hold: whole parts of a dotted name, or globs of them.

    Returns:
        The same model.

    Example:
        ```python
        from flax import nnx

        model = jaxq.nnx.quantize_model(nnx.Sequential(nnx.Linear(32, 16, rngs=nnx.Rngs(0))), "nvfp4")
        y = model(jnp.ones((8, 32)))  # [8, 16]
        ```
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
    """Collects a Flax NNX model's parameters and batch statistics, for `jaxq.save` and `jaxq.nnx.load`.

    A layer that is packed, or trained in a recipe, gives its rounded weight as `<module>.weight`, a `QArray` of
    `[out, in]`. A `RotatedLinear` gives the fields of its `RotatedArray` instead.

    Returns:
        The tensors by their dotted names.

    Example:
        ```python
        from flax import nnx

        model = jaxq.nnx.quantize_model(nnx.Sequential(nnx.Linear(32, 16, rngs=nnx.Rngs(0))), "nvfp4")
        jaxq.save(jaxq.nnx.export(model), "exported")
        ```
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
