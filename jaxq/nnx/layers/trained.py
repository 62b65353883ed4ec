"""Flax's layers, trained in a recipe."""

import weakref
from collections.abc import Iterable
from typing import cast

import jax
import numpy as np
from flax import nnx

from jaxq import training
from jaxq.formats.qarray import QArray
from jaxq.formats.typing import PyTree
from jaxq.nnx.layers.calls import Sharding, as_flax, inputs_of, output_of
from jaxq.nnx.layers.kernels import FlaxLayer, KernelAxes, of_each_matrix, stack_shape, vmapped
from jaxq.runtime import private_jax
from jaxq.training import Recipe
from jaxq.training.state import initial, ref_of
from jaxq.transform.autocast import Products

# The layer that Flax last took apart, by the id of its state.
_sources: weakref.WeakValueDictionary[int, "TrainedLayer"] = weakref.WeakValueDictionary()


class TrainedLayer(nnx.Module):
    """What `Linear`, `LinearGeneral` and `Einsum` add to Flax's layers."""

    kernel: nnx.Param[jax.Array]
    scaling: PyTree

    def __init__(self, *args: PyTree, recipe: str | Recipe = "fp8", rngs: nnx.Rngs, **options: PyTree) -> None:
        super().__init__(*args, rngs=rngs, **options)  # type: ignore[call-arg]
        recipe = training.get_recipe(recipe)
        self._adopt(recipe, rngs.params() if recipe.stochastic else None)

    def quantized_weight(self) -> QArray:
        """Returns the rounded weight that the next call multiplies by, as `[out, in]`."""
        scales = None if self._state is None else training.scales_of(self._state[...], self.recipe)
        return of_each_matrix(lambda w, own: training.quantized_weight(w, self._recipe, scales=own), self._flax, scales)

    @property
    def _flax(self) -> FlaxLayer:
        return cast(FlaxLayer, self)

    @property
    def _state(self) -> jax.Ref | None:
        """A history that could not be written to would go stale."""
        return self.scaling if isinstance(self.scaling, jax.Ref) else None

    @property
    def _recipe(self) -> Recipe:
        return self.recipe._replace(history=0) if self._state is None else self.recipe

    def _next_key(self) -> jax.Array | None:
        return None if self.rngs is None else self.rngs()

    def _adopt(self, recipe: Recipe, key: jax.Array | None) -> None:
        stack, is_one_matrix = stack_shape(self._flax), len(KernelAxes.of(self._flax).matrices) == 2
        self.recipe = recipe
        self.scaling = nnx.data(initial(recipe, stack) if recipe.history and is_one_matrix else None)
        self.rngs = nnx.data(_streams(key, stack) if recipe.stochastic and key is not None else None)

    def __setattr__(self, name: str, value: PyTree) -> None:
        super().__setattr__(name, value)
        if name == "scaling":
            self._own_state()

    def _graph_node_flatten(self) -> PyTree:
        if isinstance(state := vars(self).get("scaling"), jax.Ref):
            _sources[id(state)] = self
        return super()._graph_node_flatten()

    def _graph_node_init(self, attributes: Iterable[tuple[str | int, PyTree]]) -> None:
        """Flax calls this in `merge` and `clone`, and on each side of a transformation."""
        super()._graph_node_init(attributes)
        self._own_state()

    def _own_state(self) -> None:
        if not private_jax.is_tracing() and (isinstance(self.scaling, jax.Array | np.ndarray) or self._is_clone()):
            vars(self)["scaling"] = ref_of(self.scaling[...])

    def _is_clone(self) -> bool:
        """`nnx.clone` copies Variables, but not a Ref."""
        source = _sources.get(id(self.scaling), self)
        return source.kernel is not self.kernel and source.kernel[...] is self.kernel[...]


class Linear(TrainedLayer, nnx.Linear):
    """An `nnx.Linear` that trains in a recipe. It takes Flax's arguments, and `recipe`, which is "fp8" by default.

    Attributes:
        kernel: `[in, out]`, as in Flax. It stays wide, and is rounded from its own type, whatever `dtype` is.
        recipe: How its operands and gradients are rounded.
        scaling: None, or for a recipe with a history, its state. That is a `jax.Ref`, for the backward pass to write
            to. No transformation can return one, so inside one it is made as an array, which is not used.
        rngs: None, or for a recipe that rounds stochastically, its own random stream.

    Example:
        ```python
        from flax import nnx

        layer = jaxq.nnx.Linear(32, 16, recipe="fp8", rngs=nnx.Rngs(0))
        y = layer(jnp.ones((8, 32)))  # [8, 16]
        ```
    """

    def __call__(self, inputs: jax.Array, out_sharding: Sharding = None) -> jax.Array:
        """Applies the layer: from `[..., in]` to `[..., out]`."""
        x, bias = inputs_of(self, inputs, self.kernel.dtype)
        y = training.linear(
            x, self.kernel[...], bias, recipe=self._recipe, transposed=True, state=self._state, key=self._next_key()
        )
        return output_of(self, y, out_sharding)


class LinearGeneral(TrainedLayer, nnx.LinearGeneral):
    """An `nnx.LinearGeneral`, of which attention's projections are made, that trains in a recipe.

    It takes Flax's arguments and `recipe`, and has the attributes that `Linear` has.

    Example:
        ```python
        from flax import nnx

        layer = jaxq.nnx.LinearGeneral(32, (2, 8), recipe="fp8", rngs=nnx.Rngs(0))
        y = layer(jnp.ones((8, 32)))  # [8, 2, 8]
        ```
    """

    def __call__(self, inputs: jax.Array, out_sharding: Sharding = None) -> jax.Array:
        """Applies the layer, as Flax's does."""
        products = Products(self._recipe, None, self._state, self._next_key())
        return as_flax(self, nnx.LinearGeneral, self.kernel[...], products)(inputs, out_sharding=out_sharding)


class Einsum(TrainedLayer, nnx.Einsum):
    """An `nnx.Einsum` that trains in a recipe.

    It takes Flax's arguments and `recipe`, and has the attributes that `Linear` has.

    Example:
        ```python
        from flax import nnx

        layer = jaxq.nnx.Einsum("td,dhw->thw", (32, 2, 8), recipe="fp8", rngs=nnx.Rngs(0))
        y = layer(jnp.ones((8, 32)))  # [8, 2, 8]
        ```
    """

    def __call__(self, inputs: jax.Array, einsum_str: str | None = None, out_sharding: Sharding = None) -> jax.Array:
        """Applies the layer, as Flax's does."""
        products = Products(self._recipe, None, self._state, self._next_key())
        return as_flax(self, nnx.Einsum, self.kernel[...], products)(inputs, einsum_str, out_sharding=out_sharding)


TRAINED: dict[type, type[TrainedLayer]] = {nnx.Linear: Linear, nnx.LinearGeneral: LinearGeneral, nnx.Einsum: Einsum}


def _streams(key: jax.Array, stack: tuple[int, ...]) -> nnx.Rngs:
    return vmapped(nnx.Rngs, len(stack))(jax.random.split(key, stack) if stack else key)
