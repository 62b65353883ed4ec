"""A product and its two gradients as one primitive, so that kernels serve derivatives of any order and either mode.

They are the three partial derivatives of one sum, such as that of `g * (x @ w.T)`: each gives an array like one factor,
from the other two.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxq.formats.typing import PyTree
from jaxq.runtime.gradients import varying_alike

Map = Callable[..., jax.Array]
Shape = tuple[int, ...]

_trilinear_p = Primitive("jaxq_trilinear")


def trilinear(maps: Sequence[Map], shape: Shape, second: jax.Array, third: jax.Array, indices: PyTree) -> jax.Array:
    """`maps[0](second, third, indices)`, of that shape. Each map takes the other two factors in their order.

    All three factors have one type. Use it under `jit`.
    """
    leaves, structure = jax.tree.flatten(indices)

    def flattened(function: Map) -> Map:
        return lambda a, b, *leaves: function(a, b, jax.tree.unflatten(structure, leaves))

    options = {"maps": tuple(map(flattened, maps)), "shapes": (shape, second.shape, third.shape), "missing": 0}
    return _trilinear_p.bind(*varying_alike([second, third, *leaves]), **options)


def _apply(*args: jax.Array, maps: Sequence[Map], shapes: Sequence[Shape], missing: int) -> jax.Array:
    del shapes
    return maps[missing](*args)


@_trilinear_p.def_abstract_eval
def _abstract_eval(
    first: jax.core.ShapedArray, *_others: object, maps: Sequence[Map], shapes: Sequence[Shape], missing: int
) -> jax.core.ShapedArray:
    del maps
    return first.update(shape=shapes[missing], sharding=first.sharding.update(spec=jax.P()), weak_type=False)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[PyTree], **options: PyTree) -> tuple[jax.Array, jax.Array]:
    parts = [
        _trilinear_p.bind(*primals[:index], tangent, *primals[index + 1 :], **options)
        for index, tangent in enumerate(tangents[:2])
        if not isinstance(tangent, ad.Zero)
    ]
    return _trilinear_p.bind(*primals, **options), functools.reduce(operator.add, parts)


def _transpose(g: PyTree, *args: PyTree, missing: int, **options: PyTree) -> list[jax.Array | None]:
    factors = [*args[:missing], g, *args[missing:2]]
    wanted = list(map(ad.is_undefined_primal, factors)).index(True)
    known = map(ad.instantiate_zeros, factors[:wanted] + factors[wanted + 1 :])
    result = _trilinear_p.bind(*known, *args[2:], missing=wanted, **options)
    return [result if ad.is_undefined_primal(each) else None for each in args]


def _batch(
    args: Sequence[jax.Array], axes: Sequence[int | None], *, maps: Sequence[Map], shapes: Sequence[Shape], missing: int
) -> tuple[jax.Array, int]:
    size = next(arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None)
    stacks = [
        jnp.broadcast_to(arg, (size, *arg.shape)) if axis is None else jnp.moveaxis(arg, axis, 0)
        for arg, axis in zip(args, axes, strict=True)
    ]
    options = {"maps": tuple(map(jax.vmap, maps)), "shapes": tuple((size, *each) for each in shapes)}
    return _trilinear_p.bind(*stacks, missing=missing, **options), 0


_trilinear_p.def_impl(_apply)
mlir.register_lowering(_trilinear_p, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_jvps[_trilinear_p] = _jvp
ad.primitive_transposes[_trilinear_p] = _transpose
batching.primitive_batchers[_trilinear_p] = _batch
