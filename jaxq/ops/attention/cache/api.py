"""Attention over a cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxq.formats.typing import PyTree
from jaxq.ops.attention.api import attention, window_sides
from jaxq.ops.attention.cache import reference
from jaxq.ops.attention.cache.storage import CACHE_FORMATS, TOKENS, KVCache, checked, clipped, labelled
from jaxq.runtime import arguments
from jaxq.runtime.dispatch import Target, target_for
from jaxq.runtime.gradients import straight_through
from jaxq.runtime.partitioning import Axes, over_shards

_MOST_TOKENS = 32  # Decoding reads the cache once for every 8 queries of a KV head. Past this, `attention` is faster.


def cached_attention(
    q: ArrayLike,
    cache: KVCache,
    *,
    scale: float | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    query_seq_lengths: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Attends from the tokens that were appended last to all that a `KVCache` holds, causally.

    It reads the cache as it is stored, and rounds neither q nor the probabilities to FP8. A query with nothing to
    attend to gives zeros, and a sequence that has `overflowed` gives NaN. The cache is a constant to autodiff.

    Args:
        q: `[batch, tokens, heads, width]` in bf16, f16 or f32. Each KV head serves `heads / kv_heads` neighbouring
            heads of q.
        cache: One that has these tokens' keys and values in it already.
        scale: A positive Python number; by default `width ** -0.5`.
        local_window_size: How many keys a query sees before its own, or `attention`'s pair that starts with that.
        query_seq_lengths: Integers `[batch]`: the `counts` of that append. Later queries give zeros.
        sinks: `[heads]`: for each head, one more score in every softmax, which has no value.
        backend: "mosaic" or "xla"; by default the fastest.

    Returns:
        An array of q's shape and type.

    Example:
        ```python
        q, k, v = jnp.ones((3, 1, 5, 2, 64), jnp.bfloat16)
        cache = jaxq.KVCache.empty(batch=1, capacity=128, kv_heads=2, width=64).append(k, v)
        out = jaxq.cached_attention(q, cache)  # [1, 5, 2, 64]
        ```
    """
    q, cache = arguments.array("q", q), checked(cache)
    batch, kv_heads, capacity, width = cache.shape
    if q.ndim != 4 or (q.shape[0], q.shape[2] % kv_heads, q.shape[3]) != (batch, 0, width):
        raise ValueError(
            f"q has shape {q.shape}, but this cache needs [batch, tokens, heads, width] with a batch of {batch}, "
            f"a multiple of {kv_heads} heads, and a width of {width}"
        )
    if sinks is not None:
        sinks = arguments.shaped("sinks", arguments.array("sinks", sinks), q.shape[2:3], "one for each head of q")
    counts = arguments.for_each_sequence("query_seq_lengths", query_seq_lengths, q.shape[0], 0, q.shape[1])
    scale = width**-0.5 if scale is None else arguments.positive("scale", scale)
    target, window = target_for("cached_attention", backend, q, cache), _window(local_window_size, capacity)
    return (_decode if q.shape[1] <= _MOST_TOKENS else _prefill)(target, scale, window, q, cache, counts, sinks)


def _window(size: int | tuple[int, int] | None, capacity: int) -> int | None:
    """How many earlier keys a query sees, or None if that is all that the cache can hold."""
    before = capacity if size is None else window_sides(size)[0]
    return before if before < capacity else None


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _decode(
    target: Target,
    scale: float,
    window: int | None,
    q: jax.Array,
    cache: KVCache,
    counts: jax.Array | None,
    sinks: jax.Array | None,
) -> jax.Array:
    attend = functools.partial(reference.attend, format=CACHE_FORMATS[cache.format], scale=scale, window=window)

    def shard(
        _: Axes, q: jax.Array, stored: PyTree, lengths: PyTree, centre: PyTree, counts: PyTree, sinks: PyTree
    ) -> jax.Array:
        if sinks is not None and centre is not None:
            sinks = reference.sinks_for(q, sinks, centre, scale)
        inputs: PyTree = q, *stored, lengths, counts, sinks
        out = target.run(reference.attend, *lax.stop_gradient(inputs), **attend.keywords)
        return straight_through(out, attend(*inputs))

    others = {"query_seq_lengths": (clipped(counts, q.shape[1]), "b"), "sinks": (sinks, "h")}
    return over_shards(shard, TOKENS, target, q=(q, TOKENS), **labelled(lax.stop_gradient(cache)), **others)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _prefill(
    target: Target,
    scale: float,
    window: int | None,
    q: jax.Array,
    cache: KVCache,
    counts: jax.Array | None,
    sinks: jax.Array | None,
) -> jax.Array:
    counts = clipped(counts, q.shape[1])
    out = attention(
        q,
        *cache.dequantize(q.dtype),
        format=None,
        is_causal=True,
        scale=scale,
        local_window_size=window,
        query_seq_lengths=counts,
        query_offsets=cache.lengths - (q.shape[1] if counts is None else counts),
        sinks=sinks,
        backend=target.backend,
    )
    return jnp.where(cache.overflowed[:, None, None, None], np.nan, out)
