"""`training.linear`: the two passes as one differentiable function."""

import functools
from collections.abc import Hashable
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxq.formats.typing import PyTree
from jaxq.runtime import arguments
from jaxq.runtime.gradients import split_as, split_of, varying_alike
from jaxq.training.passes import backward, forward
from jaxq.training.recipes import Recipe, get_recipe
from jaxq.training.rounded import SharedInput
from jaxq.training.state import recorded, scales_of


class _Static(NamedTuple):
    recipe: Recipe
    transposed: bool
    axis_name: Hashable | None
    backend: str | None
    w_dtype: np.dtype
    bias_dtype: np.dtype | None
    specs: tuple[PartitionSpec | None, ...]  # Of x, w and the bias.

    @property
    def options(self) -> dict[str, PyTree]:
        return {
            "recipe": self.recipe,
            "transposed": self.transposed,
            "axis_name": self.axis_name,
            "backend": self.backend,
        }


def linear(
    x: ArrayLike | SharedInput,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    recipe: str | Recipe = "fp8",
    transposed: bool = False,
    state: jax.Ref | None = None,
    key: jax.Array | None = None,
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Computes `x @ w.T + bias` for training, with its product and both of its gradient's products in a narrow format.

    The weight stays wide and is rounded at each call, as the recipe says. Only rounded operands are saved for the
    backward pass. There is no second derivative.

    Args:
        x: `[..., K]`, or a `SharedInput` from `share`, `rms_norm` or `swiglu`.
        w: `[N, K]`, of any floating-point type, which its gradient has too.
        bias: `[N]`.
        recipe: One of `recipe_names()`, or a `Recipe`.
        transposed: Whether w and its gradient are `[K, N]`, so that the product is `x @ w`.
        state: This layer's `new_state`, for a recipe with a history. The backward pass writes to it.
        key: A new random key for each call, for a recipe that rounds stochastically.
        axis_name: The `shard_map` axes over which x's rows are split. Their shards then agree on a scale.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        `[..., N]`, in x's type.

    Example:
        ```python
        x, w = jnp.ones((8, 32)), jnp.ones((16, 32))
        dw = jax.grad(lambda w: jaxq.training.linear(x, w, recipe="fp8").sum())(w)  # [16, 32]
        ```
    """
    recipe, w = get_recipe(recipe), arguments.array("w", w)
    shared = x if isinstance(x, SharedInput) else SharedInput(arguments.array("x", x), None, recipe)
    bias = None if bias is None else arguments.array("bias", bias)
    if state is not None and not isinstance(state, jax.Ref):
        raise TypeError(f"state is a {type(state).__name__}; pass a jax.Ref, from new_state")
    if state is not None and len(state.shape) > 2:
        raise ValueError(f"state has shape {state.shape}, that of a stack; pass this layer's, as in state.at[index]")
    scales = None if state is None else scales_of(state[...], recipe)
    specs = tuple(None if each is None else split_of(each) for each in (shared.values, w, bias))
    static = _Static(recipe, bool(transposed), axis_name, backend, w.dtype, None if bias is None else bias.dtype, specs)
    return _linear(static, *varying_alike((shared, w, bias)), scales, state, key)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(
    static: _Static,
    x: SharedInput,
    w: jax.Array,
    bias: jax.Array | None,
    scales: jax.Array | None,
    _state: object,
    _key: object,
) -> jax.Array:
    return forward(x, w, bias, scales=scales, wants=(False, False), **static.options)[0]


def _forward(
    static: _Static,
    x: SharedInput,
    w: jax.Array,
    bias: jax.Array | None,
    scales: jax.Array | None,
    state: jax.Ref | None,
    key: jax.Array | None,
) -> tuple[jax.Array, PyTree]:
    refuse_tangents((x.values, w))
    y, saved = forward(x, w, bias, scales=scales, **static.options)
    return y, (saved, scales, state, key)


def _backward(static: _Static, residuals: PyTree, g: jax.Array) -> tuple[PyTree, ...]:
    saved, scales, state, key = residuals
    refuse_tangents(g)
    dx, dw, dbias, amaxes = backward(saved, g, w_dtype=static.w_dtype, scales=scales, key=key, **static.options)
    if amaxes is not None:
        state[...] = recorded(state[...], amaxes)
    gradients = dx, dw, None if static.bias_dtype is None else dbias.astype(static.bias_dtype)
    dx, dw, dbias = map(split_as, gradients, static.specs)
    return SharedInput(dx, None, static.recipe), dw, dbias, None, None, None


_linear.defvjp(_forward, _backward)


def refuse_tangents(arrays: PyTree) -> PyTree:
    """The same arrays. A pass is itself differentiated only for a second derivative, and then this raises."""
    return _without_derivative(jax.tree.map(jnp.asarray, arrays))  # Under vmap, custom_jvp takes no NumPy array.


@jax.custom_jvp
def _without_derivative(arrays: PyTree) -> PyTree:
    return arrays


@_without_derivative.defjvp
def _(_primals: object, _tangents: object) -> NoReturn:
    raise TypeError(
        "jaxq.training has no second derivative, which rounding would make zero; "
        "use jaxq.linear, jaxq.grouped_linear or jaxq.moe"
    )
