"""The public functions of DeepSeek V4.1's fused ops."""

import functools
import math
import numbers
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.format import ACTIVATION_FORMAT
from jaxq.formats.minifloat import widen
from jaxq.formats.typing import AnyArray
from jaxq.ops.deepseek import reference
from jaxq.ops.deepseek.gradient import smooth_markov_logits
from jaxq.ops.experts.gradient import smooth_gated
from jaxq.ops.experts.reference import combine
from jaxq.ops.experts.variants import ExpertVariant
from jaxq.ops.quantize.api import fake_quantize_on
from jaxq.runtime import arguments
from jaxq.runtime.dispatch import Target, target_for
from jaxq.runtime.gradients import straight_through
from jaxq.runtime.partitioning import Axes, over_shards
from jaxq.runtime.shapes import as_rows


def act_qdq(x: ArrayLike, *, backend: str | None = None) -> jax.Array:
    """Rounds activations to MXFP8 and back, as DeepSeek V4.1 does before each product.

    Each block's largest magnitude counts as at least 1e-4. The gradient passes straight through.

    Args:
        x: `[..., K]` in f32, f16 or bf16, with K a multiple of 32.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        An array of x's shape and type.

    Example:
        ```python
        rounded = jaxq.act_qdq(jnp.linspace(-1, 1, 32))
        ```
    """
    x = arguments.whole_blocks("x", arguments.array("x", x), 32)
    target = target_for("act_qdq", backend, x).on_padded_rows()
    return fake_quantize_on(target, ACTIVATION_FORMAT, x.dtype, None, None, x, None, None)


def swiglu_qdq(
    gate: ArrayLike,
    up: ArrayLike,
    route_weight: ArrayLike | None = None,
    *,
    limit: float | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Applies DeepSeek V4.1's expert activation, and rounds the result for the down projection, in one pass.

    It is `act_qdq(bf16(route_weight * silu(gate) * up))`, with the gradient of the unrounded SwiGLU.

    Args:
        gate: `[..., I]`, with I a multiple of 32. It is rounded to bf16 first.
        up: Like gate.
        route_weight: `[...]` or `[..., 1]`: a factor for each row.
        limit: Caps `gate` from above and clamps `up`; DeepSeek's is 10. None, or 0 or less, does neither.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        bf16 `[..., I]`.

    Example:
        ```python
        gate, up = jnp.ones((2, 4, 32))
        hidden = jaxq.swiglu_qdq(gate, up, jnp.full(4, 0.5), limit=10.0)
        ```
    """
    gate = arguments.whole_blocks("gate", arguments.array("gate", gate), 32)
    up = arguments.shaped("up", arguments.array("up", up), gate.shape, "that of gate")
    if route_weight is not None:
        route_weight = arguments.array("route_weight", route_weight, min_ndim=0)
        if route_weight.shape != (*gate.shape[:-1], 1):
            arguments.shaped("route_weight", route_weight, gate.shape[:-1], "one value for each row of gate")
    if limit is not None and (not isinstance(limit, numbers.Real) or math.isnan(limit)):
        raise TypeError(f"limit is {limit!r}; pass a Python number or None")
    limit = float(limit) if limit is not None and limit > 0 else None
    return _swiglu_qdq(target_for("swiglu_qdq", backend, gate, up), limit, gate, up, route_weight)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _swiglu_qdq(
    target: Target, limit: float | None, gate: jax.Array, up: jax.Array, route_weight: jax.Array | None
) -> jax.Array:
    def shard(axes: Axes, gate: jax.Array, up: jax.Array, factor: jax.Array | None) -> jax.Array:
        axes.keep_blocks("gate", gate.shape, "*k", (32,))
        weights = None if factor is None else straight_through(widen(factor), factor).reshape(factor.size, 1)
        matrices = as_rows(gate), as_rows(up), weights
        rounded = target.run(reference.swiglu_qdq, *lax.stop_gradient(matrices), limit=limit)
        return straight_through(rounded, smooth_gated(*matrices, ExpertVariant(limit))).reshape(gate.shape)

    factor = None if route_weight is None else route_weight.reshape(gate.shape[:-1])
    return over_shards(shard, "*k", target, gate=(gate, "*k"), up=(up, "*k"), route_weight=(factor, "*"))


def moe_combine(parts: ArrayLike, shared: ArrayLike | None, ids: ArrayLike, *, backend: str | None = None) -> jax.Array:
    """Adds up each token's results from its experts, in DeepSeek V4.1's order, and so to its bits.

    Each part is rounded to bf16. They are added in f32 by ascending id, and `shared` last.

    Args:
        parts: `[..., k, H]`, already weighted, as from `moe_slots`.
        shared: None, or the shared expert's result, `[..., H]`.
        ids: Integers `[..., k]`. A part whose id is -1 is left out, whatever it holds.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        bf16 `[..., H]`.

    Example:
        ```python
        y = jaxq.moe_combine(jnp.ones((1, 3, 32)), None, jnp.array([[5, -1, 2]]))
        assert y[0, 0] == 2
        ```
    """
    parts = arguments.array("parts", parts, min_ndim=2)
    ids = arguments.integers("ids", ids, -1, np.iinfo(np.int32).max)
    arguments.shaped("ids", ids, parts.shape[:-1], "one for each part")
    if shared is not None:
        shape = (*parts.shape[:-2], parts.shape[-1])
        shared = arguments.shaped("shared", arguments.array("shared", shared), shape, "that of the result")
    return _moe_combine(target_for("moe_combine", backend, parts), parts, shared, ids)


@functools.partial(jax.jit, static_argnums=0)
def _moe_combine(target: Target, parts: jax.Array, shared: jax.Array | None, ids: jax.Array) -> jax.Array:
    shard = functools.partial(_combine_shard, target)
    return over_shards(shard, "*h", target, parts=(parts, "*_h"), shared=(shared, "*h"), ids=(ids, "*_"))


def _combine_shard(target: Target, _: Axes, parts: jax.Array, shared: jax.Array | None, ids: jax.Array) -> jax.Array:
    *leading, k, width = parts.shape
    tokens = math.prod(leading)
    positions = jnp.arange(tokens * k, dtype=jnp.int32).reshape(tokens, k)
    rows = parts.reshape(tokens * k, width), positions, ids.reshape(tokens, k).astype(jnp.int32), None
    extra = None if shared is None else shared.reshape(tokens, width)
    y = target.run(combine, *lax.stop_gradient((*rows, extra)), dtype=BF16).reshape(*leading, width)
    smooth = jnp.where(ids[..., None] >= 0, parts.astype(F32), 0).sum(-2)
    return straight_through(y, smooth if shared is None else smooth + shared.astype(F32))


class MarkovCache(NamedTuple):
    """What `markov_logits` adds for some frequent tokens, computed ahead by `markov_cache`.

    Attributes:
        slot_of_token: int32 `[V]`: each token's place in `rows`, or -1.
        rows: f32 `[tokens, Vr]`. It has one row even if no token is cached.
    """

    slot_of_token: AnyArray
    rows: AnyArray


def markov_logits(
    base: ArrayLike,
    prev: ArrayLike,
    w1: ArrayLike,
    w2: ArrayLike,
    cache: MarkovCache | None = None,
    *,
    backend: str | None = None,
) -> jax.Array:
    """Applies DeepSeek V4.1's Markov head, a low-rank bias from the previous token: `base + w1[prev] @ w2.T`.

    A row's bits do not depend on the batch, or on whether it is cached.

    Args:
        base: The logits, f32 `[..., Vr]`, for all or part of a vocabulary of V tokens.
        prev: The previous tokens, `[...]`. If they are traced, one that is out of range adds nothing.
        w1: `[V, rank]`.
        w2: `[Vr, rank]`. It is not read for 16 rows in a run that are all cached.
        cache: From `markov_cache`, on the same back end and kind of device.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        f32 `[..., Vr]`.

    Example:
        ```python
        w1, w2 = jnp.ones((2, 10, 4))
        logits = jaxq.markov_logits(jnp.zeros((2, 10)), jnp.array([3, 7]), w1, w2)
        ```
    """
    base, (w1, w2) = arguments.array("base", base, (F32,)), _matrices(w1, w2)
    prev = arguments.integers("prev", prev, 0, len(w1) - 1)
    arguments.shaped("base", base, (*prev.shape, len(w2)), "that of prev, and one logit for each row of w2")
    if cache is not None:
        slots, rows = (
            arguments.array("the cache's slots", cache[0], (np.int32,)),
            arguments.array("the cache", cache[1], (F32,)),
        )
        if slots.shape != w1.shape[:1] or rows.shape[1:] != w2.shape[:1] or not len(rows):
            raise ValueError(f"the cache has shapes {slots.shape} and {rows.shape}, so is not that of these matrices")
        cache = MarkovCache(slots, rows)
    return _markov_logits(target_for("markov_logits", backend, base, w2), base, prev, w1, w2, cache)


def markov_cache(w1: ArrayLike, w2: ArrayLike, tokens: Iterable[int], *, backend: str | None = None) -> MarkovCache:
    """Computes ahead what `markov_logits` adds after some tokens, such as the most frequent ones.

    Args:
        w1: `[V, rank]`.
        w2: `[Vr, rank]`.
        tokens: Those to cache. Repeats, and tokens that are out of range, are dropped.
        backend: The one that `markov_logits` will have.

    Example:
        ```python
        w1, w2 = jnp.ones((2, 10, 4))
        cache = jaxq.markov_cache(w1, w2, [3, 7])
        assert cache.rows.shape == (2, 10)
        ```
    """
    w1, w2 = _matrices(w1, w2)
    kept = np.array([token for token in dict.fromkeys(map(int, tokens)) if 0 <= token < len(w1)], np.int32)
    slots = jnp.full(len(w1), -1, jnp.int32).at[kept].set(np.arange(len(kept), dtype=np.int32))
    base = jnp.full((max(len(kept), 1), len(w2)), -0.0, F32)  # Adding it changes no bit.
    return MarkovCache(slots, markov_logits(base, kept, w1, w2, backend=backend) if len(kept) else base)


def _matrices(w1: ArrayLike, w2: ArrayLike) -> tuple[jax.Array, jax.Array]:
    w1, w2 = arguments.array("w1", w1), arguments.array("w2", w2)
    if w1.ndim != 2 or w2.shape[1:] != w1.shape[1:] or not len(w1):
        raise ValueError(f"w1 has shape {w1.shape} and w2 {w2.shape}, but they must be [V, rank] and [Vr, rank]")
    return w1, w2


@functools.partial(jax.jit, static_argnums=0)
def _markov_logits(
    target: Target, base: jax.Array, prev: jax.Array, w1: jax.Array, w2: jax.Array, cache: MarkovCache | None
) -> jax.Array:
    def shard(
        _: Axes, base: jax.Array, prev: jax.Array, w1: jax.Array, w2: jax.Array, cache: MarkovCache | None
    ) -> jax.Array:
        rows = as_rows(base), prev.reshape(-1), w1, w2
        y = target.run(reference.markov_logits, *lax.stop_gradient((*rows, cache)))
        return straight_through(y, smooth_markov_logits(*rows)).reshape(base.shape)

    cached = cache, MarkovCache("_", "_v") if cache else ""
    return over_shards(
        shard, "*v", target, base=(base, "*v"), prev=(prev, "*"), w1=(w1, ""), w2=(w2, "v_"), cache=cached
    )
