"""`markov_logits` and its cache."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxq.formats.format import F32
from jaxq.ops import arguments
from jaxq.ops.dispatch import Target, target_for
from jaxq.ops.rows import as_rows
from jaxq.ops.sharded import Axes, over_shards
from jaxq.reference.gradients import straight_through
from jaxq.reference.markov import smooth_markov_logits


class MarkovCache(NamedTuple):
    """What `markov_logits` adds for some tokens.

    Attributes:
        slot_of_token: int32 [V]: a token's row, or -1.
        rows: f32 [at least 1, Vr].
    """

    slot_of_token: Any
    rows: Any


def markov_logits(
    base: ArrayLike,
    prev: ArrayLike,
    w1: ArrayLike,
    w2: ArrayLike,
    cache: MarkovCache | None = None,
    *,
    backend: str | None = None,
) -> jax.Array:
    """`base + w1[prev] @ w2.T`, in f32. A row's bits do not depend on the batch, or on whether it is cached.

    Args:
        base: f32 [..., Vr].
        prev: Tokens [...]. If they are traced, one that is out of range adds nothing.
        w1: [V, rank].
        w2: [Vr, rank]. It is not read for 16 rows in a run that are all cached.
        cache: From `markov_cache`, on the same back end and kind of device.
        backend: "xla" or "triton"; by default the fastest.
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
    """The rows of these tokens, in order, less repeats and those that are out of range."""
    w1, w2 = _matrices(w1, w2)
    kept = np.array([token for token in dict.fromkeys(map(int, tokens)) if 0 <= token < len(w1)], np.int32)
    slots = jnp.full(len(w1), -1, jnp.int32).at[kept].set(np.arange(len(kept), dtype=np.int32))
    base = jnp.full((max(len(kept), 1), len(w2)), -0.0, F32)  # Adding it changes no bit.
    return MarkovCache(slots, markov_logits(base, kept, w1, w2, backend=backend) if len(kept) else base)


def _matrices(w1: Any, w2: Any) -> tuple[jax.Array, jax.Array]:
    w1, w2 = arguments.array("w1", w1), arguments.array("w2", w2)
    if w1.ndim != 2 or w2.shape[1:] != w1.shape[1:] or not len(w1):
        raise ValueError(f"w1 has shape {w1.shape} and w2 {w2.shape}, but they must be [V, rank] and [Vr, rank]")
    return w1, w2


@functools.partial(jax.jit, static_argnums=0)
def _markov_logits(
    target: Target, base: jax.Array, prev: jax.Array, w1: jax.Array, w2: jax.Array, cache: MarkovCache | None
) -> jax.Array:
    def shard(_: Axes, base: jax.Array, prev: jax.Array, w1: jax.Array, w2: jax.Array, cache: Any) -> jax.Array:
        rows = as_rows(base), prev.reshape(-1), w1, w2
        y = target.run("markov_logits", *lax.stop_gradient((*rows, cache)))
        return straight_through(y, smooth_markov_logits(*rows)).reshape(base.shape)

    cached = cache, MarkovCache("_", "_v") if cache else ""
    return over_shards(shard, "*v", base=(base, "*v"), prev=(prev, "*"), w1=(w1, ""), w2=(w2, "v_"), cache=cached)
