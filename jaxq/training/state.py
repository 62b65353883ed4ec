"""Delayed scaling's state: f32 [3, 1 + history], with leading axes if layers are stacked.

Its rows are the amaxes of x, w and the gradient. The first column collects this step's, by maximum, and the others
are earlier steps', the latest first. Scales come from those alone, so they hold for a whole step, however often a layer
is used or recomputed in it. Users store this array, so its layout must not change.
"""

import inspect

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxq.formats import scales
from jaxq.formats.bits import magnitude
from jaxq.formats.dtypes import F32
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.typing import PyTree
from jaxq.runtime import arguments
from jaxq.training.recipes import Recipe, get_recipe


def new_state(recipe: str | Recipe = "fp8_delayed") -> jax.Ref:
    """A `jax.Ref` for one layer. Store `state[...]`, and restore it by assigning to that."""
    return ref_of(initial(get_recipe(recipe)))


def initial(recipe: Recipe, stack: tuple[int, ...] = ()) -> jax.Array:
    return jnp.zeros((*stack, 3, 1 + recipe.history), F32)


def ref_of(state: ArrayLike) -> jax.Ref:
    # Where JAX differentiates Refs by default, `jax.checkpoint` refuses them.
    options: dict[str, PyTree] = {"grad": False} if "grad" in inspect.signature(jax.new_ref).parameters else {}
    return jax.new_ref(jnp.asarray(state), **options)


def advance(states: PyTree) -> None:
    """Ends a step for a pytree of states. Call it once for each update of the weights."""
    for state in jax.tree.leaves(states):
        state[...] = advanced(state[...])


def advanced(state: jax.Array) -> jax.Array:
    """The array after a step. A row that saw nothing in it stays as it is."""
    _check_layout(state)
    shifted = jnp.concatenate([jnp.zeros_like(state[..., :1]), state[..., :-1]], -1)
    return jnp.where(state[..., :1] > 0, shifted, state)


def recorded(state: jax.Array, amaxes: jax.Array) -> jax.Array:
    """The array after a backward pass. An amax that is not finite is left out, or it would spoil later steps."""
    _check_layout(state)
    arguments.shaped("amaxes", amaxes, state.shape[:-1], "one for each row of the state")
    return state.at[..., 0].max(jnp.where(jnp.isfinite(amaxes), amaxes, 0))


def scales_of(state: jax.Array, recipe: str | Recipe) -> jax.Array:
    """Those of x, w and the gradient, [..., 3], and 0 where there is no history yet."""
    recipe = get_recipe(recipe)
    if state.shape[-2:] != (3, 1 + recipe.history) or state.dtype != F32 or not recipe.history:
        raise ValueError(
            f"state is {state.dtype} {state.shape}, but the recipe has a history of {recipe.history}; "
            "use new_state(recipe) with a recipe that has one, and None with any other"
        )
    peaks = magnitude(state[..., 1:]).max(-1)
    formats = recipe.activation, recipe.weight, recipe.gradient
    each = [scales.f32_scale(peaks[..., row], format, PORTABLE) for row, format in enumerate(formats) if format]
    return jnp.where(peaks > 0, jnp.stack(each, -1), 0)


def _check_layout(state: jax.Array) -> None:
    if state.shape[-2:-1] != (3,):
        raise ValueError(f"state has shape {state.shape}, but must be [..., 3, 1 + history], as from new_state")
