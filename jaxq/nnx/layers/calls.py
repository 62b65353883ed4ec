"""Calls a layer as Flax would."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxq.formats.typing import PyTree
from jaxq.transform import PackedParam
from jaxq.transform.autocast import Products
from jaxq.transform.tracing import Traced

Sharding = NamedSharding | PartitionSpec | None


def inputs_of(layer: PyTree, inputs: jax.Array, kernel_dtype: DTypeLike) -> tuple[jax.Array, jax.Array | None]:
    """x and the bias, for a stand-in of `nnx.Linear`."""
    dtype = layer.dtype or jnp.promote_types(inputs.dtype, kernel_dtype)
    return jnp.asarray(inputs, dtype), None if layer.bias is None else layer.bias[...]


def output_of(layer: PyTree, y: jax.Array, sharding: Sharding) -> jax.Array:
    y = y.astype(layer.preferred_element_type or y.dtype)
    return y if sharding is None else jax.sharding.reshard(y, sharding)


def as_flax(
    layer: nnx.Module, flax_class: type[nnx.Module], kernel: jax.Array | PackedParam, products: Products
) -> Callable[..., jax.Array]:
    """Flax's own `__call__`, on the layer's attributes and this kernel, with its product converted."""

    def call(*args: PyTree, **kwargs: PyTree) -> jax.Array:
        def plain(params: dict[str, jax.Array]) -> jax.Array:
            twin: PyTree = object.__new__(flax_class)
            twin.__dict__.update(vars(layer) | params)
            return twin(*args, **kwargs)

        traced = Traced(plain, {"kernel": kernel})
        return traced.run(products, traced.weights, followed={"kernel"})

    return call
