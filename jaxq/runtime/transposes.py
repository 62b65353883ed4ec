"""A linear map with a transpose of its own. Unlike `jax.custom_vjp`, it leaves forward derivatives working."""

import functools
from collections.abc import Callable, Sequence, Set

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Effect, Primitive
from jax.interpreters import ad, batching, mlir

from jaxq.formats.typing import PyTree

Map = Callable[..., jax.Array]

_linear_p = Primitive("jaxq_linear_map")  # `jax.custom_derivatives.linear_call` cannot be vmapped.


def with_transpose(forward: Map, backward: Map, x: jax.Array, constants: PyTree) -> jax.Array:
    """`forward(x, constants)`, whose transpose is `backward(g, constants)`. Use it under `jit`."""
    leaves, structure = jax.tree.flatten(lax.stop_gradient(constants))
    if varying := frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in leaves)) - jax.typeof(x).mat.varying:
        x = lax.pcast(x, tuple(varying), to="varying")  # Its transpose sums the shards' gradients.

    def flattened(function: Map) -> Map:
        return lambda x, *leaves: function(x, jax.tree.unflatten(structure, leaves))

    return _linear_p.bind(x, *leaves, forward=flattened(forward), backward=flattened(backward))


def _apply(*args: jax.Array, forward: Map, backward: Map) -> jax.Array:
    del backward
    return forward(*args)


@_linear_p.def_effectful_abstract_eval
def _abstract_eval(*avals: jax.core.ShapedArray, **maps: Map) -> tuple[jax.core.AbstractValue, Set[Effect]]:
    traced = jax.make_jaxpr(functools.partial(_apply, **maps))(*avals)
    return traced.out_avals[0], traced.effects


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array], **maps: Map) -> tuple[jax.Array, jax.Array]:
    return _linear_p.bind(*primals, **maps), _linear_p.bind(ad.instantiate_zeros(tangents[0]), *primals[1:], **maps)


def _transpose(g: jax.Array, _x: object, *leaves: jax.Array, forward: Map, backward: Map) -> list[jax.Array | None]:
    return [
        _linear_p.bind(ad.instantiate_zeros(g), *leaves, forward=backward, backward=forward),
        *(None for _ in leaves),
    ]


def _batch(args: Sequence[jax.Array], axes: Sequence[int | None], **maps: Map) -> tuple[jax.Array, int]:
    (x, *leaves), size = args, next(arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None)
    x = jnp.broadcast_to(x, (size, *x.shape)) if axes[0] is None else jnp.moveaxis(x, axes[0], 0)
    return _linear_p.bind(x, *leaves, **{name: jax.vmap(each, (0, *axes[1:])) for name, each in maps.items()}), 0


_linear_p.def_impl(_apply)
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
