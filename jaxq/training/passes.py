"""A layer's forward and backward passes as pure functions, for frameworks that do their own differentiation."""

import dataclasses
from collections.abc import Hashable

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxq.formats.dtypes import F32
from jaxq.formats.qarray import QArray
from jaxq.formats.sharding import Names
from jaxq.formats.typing import PyTree
from jaxq.runtime import arguments
from jaxq.runtime.dispatch import target_for
from jaxq.training import shards
from jaxq.training.layer import Layer
from jaxq.training.recipes import Recipe, get_recipe
from jaxq.training.rounded import Rounded, SharedInput
from jaxq.training.saved import Saved, named, parts_of


def forward(
    x: ArrayLike | SharedInput,
    w: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    *,
    recipe: str | Recipe = "fp8",
    transposed: bool = False,
    scales: jax.Array | None = None,
    wants: tuple[bool, bool] = (True, True),
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> tuple[jax.Array, Saved]:
    """Runs the forward pass of `linear` as a pure function, for a framework that does its own differentiation.

    Args:
        x: `[..., K]`, or a `SharedInput`.
        w: `[N, K]`. With a per-tensor FP8 recipe it may be `quantized_weight`'s result, whose amax then counts as 0.
        bias: `[N]`.
        recipe: One of `recipe_names()`, or a `Recipe`.
        transposed: Whether w is `[K, N]`, so that the product is `x @ w`.
        scales: For a per-tensor recipe, f32 `[3]`: those of x, w and the gradient, as from `scales_of`.
        wants: Whether `backward` is to find the gradient of x, and that of w. Only what it needs is saved.
        axis_name: The `shard_map` axes over which x's rows are split. Their shards then agree on a scale.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        `x @ w.T + bias`, `[..., N]` in x's type, and the `Saved` that `backward` needs.

    Example:
        ```python
        y, saved = jaxq.training.forward(jnp.ones((8, 32)), jnp.ones((16, 32)))
        ```
    """
    recipe = get_recipe(recipe)
    rounded = _rounded_for(x, recipe, scales) if isinstance(x, SharedInput) else None
    x = x.values if isinstance(x, SharedInput) else x
    x = arguments.quantizable(x, recipe.activation) if recipe.activation else arguments.array("x", x)
    given = _checked(scales, recipe)
    if isinstance(w, QArray):
        _check_rounded(w, recipe, transposed)
        (n, k), given[1], w = w.shape, w.scales.reshape(()), w.codes
    else:
        w, (n, k) = _checked_weight(w, recipe, transposed)
    if k != x.shape[-1]:
        raise ValueError(
            f"x has shape {x.shape} and w {w.shape}, but w must be {_layout(transposed)} with K = {x.shape[-1]}"
        )
    if bias is not None:
        bias = arguments.shaped("bias", arguments.array("bias", bias), (n,), "one value for each of w's outputs")
    layer = Layer(
        target_for("training.forward", backend, x, w).on_padded_rows(), recipe, bool(transposed), _names(axis_name)
    )
    if rounded is None:
        y, saved = shards.forward(layer, (bool(wants[0]), bool(wants[1])), x, w, bias, given)
        return y, named(saved)
    rows = dataclasses.replace(rounded, transpose=None)
    y, saved = shards.forward(layer, (bool(wants[0]), False), rows, w, bias, given)
    return y, named(saved)._replace(x=rounded.transpose if wants[1] else None)


def backward(
    saved: Saved,
    g: ArrayLike,
    *,
    recipe: str | Recipe = "fp8",
    w_dtype: DTypeLike,
    transposed: bool = False,
    scales: jax.Array | None = None,
    key: jax.Array | None = None,
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> tuple[jax.Array | None, jax.Array | None, jax.Array, jax.Array | None]:
    """Runs the backward pass of `linear` as a pure function. Give it the options that `forward` had.

    Args:
        saved: From `forward`.
        g: The result's gradient, `[..., N]`.
        recipe: As for `forward`.
        w_dtype: The type of w's gradient.
        transposed: Whether w's gradient is `[K, N]`.
        scales: As for `forward`.
        key: A new random key for each call, for a recipe that rounds stochastically.
        axis_name: As for `forward`. The gradients are then this shard's alone.
        backend: As for `forward`.

    Returns:
        Four things: the gradients of x and of w, or None for one that `forward` did not want; the bias's gradient, f32
        `[N]`; and, if `scales` were given, the amaxes for `recorded`, f32 `[3]`.

    Example:
        ```python
        y, saved = jaxq.training.forward(jnp.ones((8, 32)), jnp.ones((16, 32)))
        dx, dw, dbias, _ = jaxq.training.backward(saved, jnp.ones_like(y), w_dtype=jnp.float32)
        ```
    """
    recipe, g = get_recipe(recipe), arguments.array("g", g)
    if recipe.stochastic and key is None:
        raise ValueError("the recipe rounds stochastically; pass a key")
    layer = Layer(
        target_for("training.backward", backend, g).on_padded_rows(), recipe, bool(transposed), _names(axis_name)
    )
    return shards.backward(layer, arguments.dtype("w_dtype", w_dtype), saved, g, _checked(scales, recipe), key)


def quantized_weight(
    w: ArrayLike, recipe: str | Recipe, *, transposed: bool = False, scales: jax.Array | None = None
) -> QArray:
    """Rounds a weight exactly as the forward pass does, so that `jaxq.save` stores the model that was trained.

    Args:
        w: `[N, K]`.
        recipe: That of the layer.
        transposed: Whether w is `[K, N]`.
        scales: As for `forward`.

    Returns:
        A `QArray` of `[N, K]`, even if w is `transposed`.

    Example:
        ```python
        packed = jaxq.training.quantized_weight(jnp.ones((16, 32)), "nvfp4")
        ```
    """
    recipe = get_recipe(recipe)
    w, given = _checked_weight(w, recipe, transposed)[0], _checked(scales, recipe)
    layer = Layer(target_for("training.quantized_weight", None, w), recipe, bool(transposed))
    return shards.quantized_weight(layer, w, given[1])


def saved_weight(
    w: ArrayLike | QArray, recipe: str | Recipe, *, transposed: bool = False, scales: jax.Array | None = None
) -> PyTree:
    """Makes the `Saved.w` that `forward` makes of these arguments.

    With it a framework need not keep a rounded weight between the passes: FSDP gathers w again for the backward one.

    Example:
        ```python
        w = jnp.ones((16, 32))
        y, saved = jaxq.training.forward(jnp.ones((8, 32)), w, wants=(False, True))
        saved = saved._replace(w=jaxq.training.saved_weight(w, "fp8"))  # Just before `backward`.
        ```
    """
    recipe = get_recipe(recipe)
    if isinstance(w, QArray):
        _check_rounded(w, recipe, transposed)
        return w.codes.T, w.scales, None
    # The FP8 tensor cores need the transpose.
    return parts_of(quantized_weight(w, recipe, transposed=bool(transposed) != recipe.on_fp8_cores, scales=scales))


def _rounded_for(x: SharedInput, recipe: Recipe, scales: jax.Array | None) -> Rounded | None:
    if unlike := [name for name in Recipe._fields if getattr(x.recipe, name) != getattr(recipe, name)]:
        old, new = (getattr(each, unlike[0]) for each in (x.recipe, recipe))
        raise ValueError(
            f"x was cast for a recipe whose {unlike[0]} is {getattr(old, 'name', old)}, but this one's is "
            f"{getattr(new, 'name', new)}; pass the same recipe to both, or x.values"
        )
    if x.rounded and scales is not None:
        raise ValueError("x is cast already, by its own amax; leave scales out, or pass x.values")
    return x.rounded


def _check_rounded(w: QArray, recipe: Recipe, transposed: bool) -> None:
    if not (recipe.on_fp8_cores and recipe.weight.per_tensor):
        raise ValueError("w is rounded already, which only a per-tensor FP8 recipe allows; pass the wide weight")
    if w.format != recipe.weight or w.ndim != 2 or transposed:
        raise ValueError(
            f"w is {w.format.name} {w.shape} with transposed={transposed}, but a rounded one must be "
            f"{recipe.weight.name} [N, K] and not transposed, as from quantized_weight"
        )


def _checked_weight(w: ArrayLike, recipe: Recipe, transposed: bool) -> tuple[jax.Array, tuple[int, int]]:
    """With its N and K."""
    w = arguments.array("w", w)
    if w.ndim != 2:
        raise ValueError(f"w has shape {w.shape}, but must be {_layout(transposed)}")
    n, k = w.shape[::-1] if transposed else w.shape
    if objection := recipe.weight.cannot_pack(k):
        raise ValueError(f"w has shape {w.shape}, but {objection.replace('the last axis', 'K')}")
    return w, (n, k)


def _layout(transposed: bool) -> str:
    return "[K, N] = [in, out]" if transposed else "[N, K] = [out, in]"


def _checked(scales: jax.Array | None, recipe: Recipe) -> list[jax.Array | None]:
    if scales is None:
        if recipe.history:
            raise ValueError("the recipe's scales come from a history; pass its state, from jaxq.training.new_state")
        return [None] * 3
    if not all(each and each.per_tensor for each in (recipe.activation, recipe.weight, recipe.gradient)):
        raise ValueError("scales are those of whole tensors, which the recipe does not have; leave them out")
    return list(arguments.shaped("scales", arguments.array("scales", scales, (F32,)), (3,), "x's, w's and g's"))


def _names(axis_name: Hashable | None) -> Names:
    return tuple(jax.tree.leaves(axis_name))
