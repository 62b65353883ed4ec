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
    """Makes the state in which one layer keeps its tensors' largest magnitudes (amaxes), for delayed scaling.

    Args:
        recipe: One with a history.

    Returns:
        A `jax.Ref` of f32 `[3, 1 + history]`. Its rows are for x, w and the gradient. Its columns are this step and
        then earlier ones, the latest first. Store `state[...]` in a checkpoint, and restore it by assigning to that.

    Example:
        ```python
        x, w, state = jnp.ones((8, 32)), jnp.ones((16, 32)), jaxq.training.new_state("fp8_delayed")
        dw = jax.grad(lambda w: jaxq.training.linear(x, w, recipe="fp8_delayed", state=state).sum())(w)
        jaxq.training.advance(state)
        ```
    """
    return ref_of(initial(get_recipe(recipe)))


def initial(recipe: Recipe, stack: tuple[int, ...] = ()) -> jax.Array:
    return jnp.zeros((*stack, 3, 1 + recipe.history), F32)


def ref_of(state: ArrayLike) -> jax.Ref:
    # Where JAX differentiates Refs by default, `jax.checkpoint` refuses them.
    options: dict[str, PyTree] = {"grad": False} if "grad" in inspect.signature(jax.new_ref).parameters else {}
    return jax.new_ref(jnp.asarray(state), **options)


def advance(states: PyTree) -> None:
    """Ends a step of delayed scaling, in place. Call it once for each update of the weights.

    Args:
        states: A pytree of states from `new_state`.

    Example:
        ```python
        states = {"up": jaxq.training.new_state(), "down": jaxq.training.new_state()}
        jaxq.training.advance(states)
        ```
    """
    for state in jax.tree.leaves(states):
        state[...] = advanced(state[...])


def advanced(state: jax.Array) -> jax.Array:
    """Returns a state as it is after the end of a step: `advance` for a plain array.

    Args:
        state: f32 `[..., 3, 1 + history]`. A row that saw nothing in this step stays as it is.

    Example:
        ```python
        state = jaxq.training.advanced(jnp.zeros((3, 17)).at[:, 0].set(2.0))
        assert state[0, :2].tolist() == [0.0, 2.0]
        ```
    """
    _check_layout(state)
    shifted = jnp.concatenate([jnp.zeros_like(state[..., :1]), state[..., :-1]], -1)
    return jnp.where(state[..., :1] > 0, shifted, state)


def recorded(state: jax.Array, amaxes: jax.Array) -> jax.Array:
    """Returns a state with a backward pass's amaxes noted in this step's column, for a plain array.

    Args:
        state: f32 `[..., 3, 1 + history]`.
        amaxes: `[..., 3]`, from `backward`. One that is not finite is left out, or it would spoil later steps.

    Example:
        ```python
        state = jaxq.training.recorded(jnp.zeros((3, 17)), jnp.array([4.0, 0.5, 0.01]))
        ```
    """
    _check_layout(state)
    arguments.shaped("amaxes", amaxes, state.shape[:-1], "one for each row of the state")
    return state.at[..., 0].max(jnp.where(jnp.isfinite(amaxes), amaxes, 0))


def scales_of(state: jax.Array, recipe: str | Recipe) -> jax.Array:
    """Finds the scales that a state's history gives, for `forward` and `backward`.

    Args:
        state: f32 `[..., 3, 1 + history]`.
        recipe: One with that history.

    Returns:
        f32 `[..., 3]`: the scales of x, w and the gradient. Where there is no history yet, the scale is 0, which
        tells the passes to use the tensor's own amax.

    Example:
        ```python
        scales = jaxq.training.scales_of(jnp.ones((3, 17)), "fp8_delayed")
        ```
    """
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
