"""How rounded results are differentiated."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from jaxq.formats.typing import PyTree


@jax.custom_jvp
def straight_through(rounded: jax.Array, smooth: jax.Array) -> jax.Array:
    """The value of `rounded` with the derivative of `smooth`, which jit does not compute unless that needs it.

    `smooth + stop_gradient(rounded - smooth)` would lose negative zeros and saturated values.
    """
    del smooth
    return rounded


@straight_through.defjvp
def _(primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return straight_through(*primals), tangents[1].astype(primals[0].dtype)


def varying_alike(arrays: PyTree) -> PyTree:
    """Under `shard_map`, JAX then sums the gradient of what was the same on every device."""
    varying = frozenset().union(*(jax.typeof(each).mat.varying for each in jax.tree.leaves(arrays)))
    return jax.tree.map(
        lambda each: jax.lax.pcast(each, tuple(varying - jax.typeof(each).mat.varying), to="varying"), arrays
    )


def only_derivative(function: Callable[..., jax.Array], like: jax.ShapeDtypeStruct, *args: PyTree) -> jax.Array:
    """Zeros with the derivative of `function(*args)`, for a `smooth` that would be slow to trace or to lower."""
    leaves, structure = jax.tree.flatten(args)

    @jax.custom_jvp
    def zeros(*leaves: jax.Array) -> jax.Array:
        return varying_alike([jnp.zeros(like.shape, like.dtype), *leaves])[0]

    @functools.partial(zeros.defjvp, symbolic_zeros=True)
    def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        moving = {index: each for index, each in enumerate(tangents) if not isinstance(each, SymbolicZero)}

        def of_moving(own: dict[int, jax.Array]) -> jax.Array:
            return function(*jax.tree.unflatten(structure, (dict(enumerate(primals)) | own).values()))

        return zeros(*primals), jax.jvp(of_moving, [{index: primals[index] for index in moving}], [moving])[1]

    return zeros(*leaves)


def split_of(array: jax.Array) -> PartitionSpec:
    """Over Explicit axes."""
    return jax.typeof(array).sharding.spec


def split_as(gradient: PyTree, spec: PartitionSpec | None) -> PyTree:
    """An operand that was sliced to fit the other needs its gradient whole."""
    if gradient is None or spec is None or (sharding := jax.typeof(gradient).sharding).spec == spec:
        return gradient
    return jax.sharding.reshard(gradient, sharding.update(spec=spec))
