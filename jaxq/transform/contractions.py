"""`dot_general` and `einsum`."""

import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq.formats.qarray import QArray
from jaxq.runtime import arguments
from jaxq.training import Recipe
from jaxq.transform.autocast import Products, stateless
from jaxq.transform.params import PackedParam, is_packed
from jaxq.transform.tracing import Traced
from jaxq.transform.views import PackedView, View

Weight = ArrayLike | QArray | PackedParam


def dot_general(
    lhs: ArrayLike,
    rhs: Weight,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    recipe: str | Recipe | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Computes `lax.dot_general` of an activation and a weight that is packed, or that trains in a recipe.

    It has the same signature, so a `functools.partial` of it fits a Flax layer's `dot_general=`.

    Args:
        lhs: The activation.
        rhs: The weight: an array, a `PackedParam` or a `QArray`. A `QArray` is decoded, with a warning, unless the sum
            runs along its last axis.
        dimension_numbers: As for `lax.dot_general`.
        precision: It counts only for a weight that is neither packed nor in a recipe.
        preferred_element_type: The result's type; by default the activation's.
        out_sharding: As for `lax.dot_general`.
        recipe: A name or a `Recipe`, for a weight that is not packed.
        backend: "xla", "triton" or "mosaic"; by default the fastest.

    Example:
        ```python
        x, w = jnp.ones((8, 32)), jnp.ones((32, 16))
        y = jaxq.dot_general(x, w, (((1,), (0,)), ((), ())), recipe="fp8")  # [8, 16]
        ```
    """

    def product(x: jax.Array, w: jax.Array) -> jax.Array:
        return lax.dot_general(x, w, dimension_numbers, precision, preferred_element_type, out_sharding=out_sharding)

    return _converted(product, lhs, rhs, recipe, backend)


def einsum(
    subscripts: str,
    x: ArrayLike,
    w: Weight,
    *,
    recipe: str | Recipe | None = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Computes `jnp.einsum` of an activation and a weight that is packed, or that trains in a recipe.

    Args:
        subscripts: As for `jnp.einsum`, with the activation first.
        x: The activation.
        w: The weight: an array, a `PackedParam` or a `QArray`. A `QArray` is decoded, with a warning, unless the sum
            runs along its last axis.
        recipe: A name or a `Recipe`, for a weight that is not packed.
        preferred_element_type: The result's type; by default the activation's.
        out_sharding: As for `jnp.einsum`.
        backend: "xla", "triton" or "mosaic"; by default the fastest.

    Example:
        ```python
        x, w = jnp.ones((8, 32)), jnp.ones((32, 2, 8))
        y = jaxq.einsum("td,dhw->thw", x, w, recipe="fp8")  # [8, 2, 8]
        ```
    """
    options = {"preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    return _converted(functools.partial(jnp.einsum, subscripts, **options), x, w, recipe, backend)


class _Product(Products):
    def reached(self, w: View, what: str) -> None:
        outcome = "decoded, which is slow" if isinstance(w, PackedView) else "not rounded"
        warnings.warn(f"the weight is {outcome}, since it reaches {what}", stacklevel=1)


def _converted(
    product: Callable[[jax.Array, jax.Array], jax.Array],
    x: ArrayLike,
    w: Weight,
    recipe: str | Recipe | None,
    backend: str | None,
) -> jax.Array:
    if recipe is None and not is_packed(w):
        return product(jnp.asarray(x), jnp.asarray(w))
    if recipe is not None and is_packed(w):
        raise TypeError("the weight is packed, and so cannot be trained; leave recipe out")
    activation = arguments.array("the activation", x)
    traced = Traced(lambda params: product(activation, params["w"].astype(activation.dtype)), {"w": w})
    if not traced.weights:
        raise TypeError("the weight must be f32, f16, bf16 or packed, with two axes or more, and not empty")
    products = _Product(None if recipe is None else stateless(recipe), backend)
    return traced.run(products, traced.weights, followed={"w"})
