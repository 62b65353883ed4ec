"""Loads an export back into a Flax NNX model."""

import os
import warnings
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from jaxq.checkpoint import reader
from jaxq.checkpoint.entries import Tensor
from jaxq.checkpoint.members import members_of
from jaxq.checkpoint.notes import notes_of
from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
from jaxq.nnx.conversion import Model, exported_variables, is_convertible, joined, modules_of, name_of, pack
from jaxq.nnx.layers.kernels import matrices_shape
from jaxq.nnx.layers.packed import PackedLayer

Tensors = Mapping[str, Tensor]


def load(model: Model, source: str | os.PathLike[str] | Tensors) -> Model:
    """Loads the tensors of an `export` into a Flax NNX model, in place. On an error nothing changes.

    Each layer whose weight is rounded there becomes a packed one, with its format for activations.

    Args:
        model: One that is not packed yet. It may come from `nnx.eval_shape`, so that no wide weight is ever made.
        source: The export, or the folder in which `jaxq.save` put it.

    Returns:
        The same model.

    Example:
        ```python
        from flax import nnx

        def make():
            return nnx.Sequential(nnx.Linear(32, 16, rngs=nnx.Rngs(0)))

        jaxq.save(jaxq.nnx.export(jaxq.nnx.quantize_model(make(), "nvfp4")), "exported")
        model = jaxq.nnx.load(nnx.eval_shape(make), "exported")
        ```
    """
    source = source if isinstance(source, Mapping) else reader.load(source)
    act_formats, tensors = dict(notes_of(source).act_formats), dict(source)
    modules = modules_of(model)
    if packed := [name for name, each in modules.items() if isinstance(each, PackedLayer)]:
        raise ValueError(f"{packed[0]!r} is packed already; load into the model as it is before quantize_model")
    convertible = {name: each for name, each in modules.items() if is_convertible(each)}
    for name, layer in convertible.items():
        _restack(tensors, act_formats, name, matrices_shape(layer)[:-2])
    layers = {
        name: each for name, each in convertible.items() if isinstance(tensors.get(joined(name, "weight")), QArray)
    }
    variables = exported_variables(model, layers)
    shapes = {name: each.shape for name, each in variables.items()}
    _check(tensors, shapes | {joined(name, "weight"): matrices_shape(each) for name, each in layers.items()})
    if rounded := [name for name in variables if isinstance(tensors[name], QArray)]:
        raise ValueError(f"{rounded[0]!r} is quantized, but is not the weight of a layer that can be packed")
    for name, variable in variables.items():
        variable.set_value(jnp.asarray(tensors[name], variable.dtype))
    for name, layer in layers.items():
        weight = tensors[joined(name, "weight")]
        assert isinstance(weight, QArray)
        pack(layer, weight.per_member(weight.ndim - 2) if weight.ndim > 2 else weight, act_formats.get(name))
    state = nnx.to_flat_state(nnx.state(model))
    if abstract := [path for path, each in state if _is_abstract(each)]:
        warnings.warn(
            f"{name_of(abstract[0])!r} still has no value, since an export holds no random stream, cache or history; "
            "set it, or load into a model that is not abstract",
            stacklevel=2,
        )
    return model


def _restack(tensors: dict[str, Tensor], act_formats: dict[str, Format], module: str, stack: tuple[int, ...]) -> None:
    members = list(members_of(module, stack))
    if stack and all(f"{each}.weight" in tensors for each in members):
        matrices = [tensors.pop(f"{each}.weight") for each in members]
        tensors[f"{module}.weight"] = jax.tree.map(
            lambda *parts: jnp.stack(parts).reshape(*stack, *parts[0].shape), *matrices
        )
        if members[0] in act_formats:
            act_formats[module] = act_formats[members[0]]


def _check(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> None:
    problems = [
        *(f"{name!r} is missing" for name in shapes if name not in tensors),
        *(f"{name!r} has no place" for name in tensors if name not in shapes),
        *(
            f"{name!r} has shape {tensors[name].shape}, not {shape}"
            for name, shape in shapes.items()
            if name in tensors and tensors[name].shape != shape
        ),
    ]
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ValueError(f"the tensors do not fit this model: {', '.join(problems[:3])}{more}")


def _is_abstract(variable: nnx.Variable[jax.Array]) -> bool:
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(variable))
