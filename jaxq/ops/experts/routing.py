"""`route`."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq.formats.dtypes import F32
from jaxq.formats.minifloat import widen
from jaxq.ops.experts.variants import ExpertVariant, get_variant
from jaxq.runtime import arguments
from jaxq.runtime.gradients import straight_through
from jaxq.runtime.partitioning import Axes, over_shards


def route(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    top_k: int,
    variant: str | ExpertVariant = "swiglu",
) -> tuple[jax.Array, jax.Array]:
    """Chooses each token's experts and their weights, for `moe`. It works in f32.

    "swiglu" and "gpt_oss" take the softmax of the largest `x @ weight.T + bias`. "deepseek_v41" scores with
    `sqrt(softplus(x @ weight.T))`, adds the bias only to choose, and scales the chosen scores to add up to 1.5.

    Args:
        x: `[..., H]`.
        weight: The router's, `[E, H]`.
        bias: `[E]`.
        top_k: How many experts each token gets, from 1 to E.
        variant: As for `Experts`.

    Returns:
        The ids in int32 and the weights in f32, both `[..., top_k]`, with the best expert first.

    Example:
        ```python
        ids, weights = jaxq.route(jnp.array([[0.0, 2.0, 1.0]]), jnp.eye(3), top_k=2)
        assert ids.tolist() == [[1, 2]]
        ```
    """
    x, weight, variant = arguments.array("x", x), arguments.array("weight", weight), get_variant(variant)
    if weight.shape[1:] != x.shape[-1:]:
        raise ValueError(f"x has shape {x.shape} and weight {weight.shape}, but they must be [..., H] and [E, H]")
    if bias is not None:
        bias = arguments.shaped("bias", arguments.array("bias", bias), weight.shape[:1], "one value for each expert")
    if not isinstance(top_k, int) or not 1 <= top_k <= len(weight):
        raise ValueError(f"top_k is {top_k!r}, but must be an integer from 1 to {len(weight)}")
    if variant.scoring not in ("softmax", "sqrt_softplus"):
        raise ValueError(f"scoring is {variant.scoring!r}; use 'softmax' or 'sqrt_softplus'")
    return _route(top_k, variant, x, weight, bias)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _route(
    top_k: int, variant: ExpertVariant, x: jax.Array, weight: jax.Array, bias: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    shard = functools.partial(_route_shard, top_k, variant)
    return over_shards(shard, "*_", x=(x, "*_"), weight=(weight, ""), bias=(bias, ""))


def _route_shard(
    top_k: int, variant: ExpertVariant, _: Axes, x: jax.Array, weight: jax.Array, bias: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    logits = jnp.matmul(straight_through(widen(x), x), weight.astype(F32).T, precision=lax.Precision.HIGHEST)
    shift = 0 if bias is None else jnp.broadcast_to(bias.astype(F32), logits.shape)
    if variant.scoring == "softmax":
        best, ids = lax.top_k(logits + shift, top_k)
        return ids, jax.nn.softmax(best) * variant.route_scale
    ids = lax.top_k(jnp.sqrt(jax.nn.softplus(lax.stop_gradient(logits))) + shift, top_k)[1]
    squares = jax.nn.softplus(jnp.take_along_axis(logits, ids, -1))
    scores = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))  # No infinite slope at 0.
    return ids, scores / (scores.sum(-1, keepdims=True) + 1e-20) * variant.route_scale
