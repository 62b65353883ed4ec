"""`training.share`, `training.rms_norm` and `training.swiglu`."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxq.ops.quantize.reference import itself
from jaxq.runtime import arguments
from jaxq.runtime.dispatch import target_for
from jaxq.runtime.gradients import varying_alike
from jaxq.training.fused import gated, norm
from jaxq.training.fused.casting import shared_input
from jaxq.training.layer import Layer
from jaxq.training.recipes import Recipe, get_recipe
from jaxq.training.rounded import SharedInput


def share(
    x: ArrayLike, *, recipe: str | Recipe = "fp8", axis_name: Hashable | None = None, backend: str | None = None
) -> SharedInput:
    """Rounds an input once for all the layers that take it, such as attention's three projections.

    They give the same bits as for x itself, and save one copy of it for the backward pass.

    Args:
        x: `[..., K]`.
        recipe: That of those layers. It must need neither a history nor a key.
        axis_name: The `shard_map` axes over which x's rows are split. Their shards then agree on a scale.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Example:
        ```python
        x, w = jaxq.training.share(jnp.ones((8, 32))), jnp.ones((16, 32))
        q, k = jaxq.training.linear(x, w), jaxq.training.linear(x, 2 * w)
        ```
    """
    x = arguments.array("x", x)
    return shared_input(_layer("training.share", recipe, False, axis_name, backend, x), x, itself, [x])


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    recipe: str | Recipe = "fp8",
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> SharedInput:
    """Applies RMSNorm and rounds its result for the layers that follow, without storing it wide.

    It is `share` of `x * rsqrt(mean(x ** 2) + eps) * scale`, which is found in f32 and rounded only once.

    Args:
        x: `[..., K]`.
        scale: `[K]`; by default ones.
        eps: Keeps a row of zeros finite.
        recipe: As for `share`.
        axis_name: As for `share`.
        backend: As for `share`.

    Example:
        ```python
        normed = jaxq.training.rms_norm(jnp.ones((8, 32)), eps=1e-5)
        y = jaxq.training.linear(normed, jnp.ones((16, 32)))
        ```
    """
    x = arguments.array("x", x)
    width = x.shape[-1]
    scale = jnp.ones(width, x.dtype) if scale is None else arguments.for_each_column("scale", scale, width)
    layer = _layer("training.rms_norm", recipe, False, axis_name, backend, x)
    x, scale = varying_alike((x, scale))
    return norm.rms_norm(layer, x, scale, arguments.positive("eps", eps))


def swiglu(
    x: ArrayLike | SharedInput,
    gate: ArrayLike,
    up: ArrayLike,
    *,
    recipe: str | Recipe = "fp8",
    transposed: bool = False,
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> SharedInput:
    """Runs an MLP's gate and up projections and their SwiGLU, and rounds the result for the down projection.

    It is `share` of `silu(linear(x, gate)) * linear(x, up)`. The activation and its gradients are found in f32,
    rounded only once, and never stored wide.

    Args:
        x: `[..., K]`, or a `SharedInput`.
        gate: The gate's weight, `[N, K]`.
        up: The up projection's, `[N, K]`.
        recipe: As for `share`.
        transposed: Whether both weights and their gradients are `[K, N]`.
        axis_name: As for `share`.
        backend: As for `share`.

    Returns:
        A `SharedInput` of `[..., N]`.

    Example:
        ```python
        x, (gate, up, down) = jnp.ones((8, 32)), jnp.ones((3, 32, 32))
        y = jaxq.training.linear(jaxq.training.swiglu(x, gate, up), down)
        ```
    """
    gate = arguments.array("gate", gate)
    up = arguments.shaped("up", arguments.array("up", up), gate.shape, "that of gate")
    values = x.values if isinstance(x, SharedInput) else arguments.array("x", x)
    layer = _layer("training.swiglu", recipe, bool(transposed), axis_name, backend, values)
    shared = x if isinstance(x, SharedInput) else shared_input(layer, values, itself, [values])
    return gated.swiglu(layer, shared, (gate, up))


def _layer(
    op: str, recipe: str | Recipe, transposed: bool, axis_name: Hashable | None, backend: str | None, x: jax.Array
) -> Layer:
    recipe = get_recipe(recipe)
    if recipe.history or recipe.stochastic:
        need, instead = ("a history", "'fp8'") if recipe.history else ("a key", "the recipe without `stochastic`")
        raise ValueError(
            f"the recipe needs {need} for each layer, which {op} has no place for; "
            f"use {instead}, or give training.linear the wide array"
        )
    return Layer(target_for(op, backend, x), recipe, transposed, tuple(jax.tree.leaves(axis_name)))
