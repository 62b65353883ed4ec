"""`moe_combine`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxq.formats.format import BF16, F32
from jaxq.ops import arguments
from jaxq.ops.dispatch import Target, target_for
from jaxq.ops.sharded import Axes, over_shards
from jaxq.reference.gradients import straight_through


def moe_combine(parts: ArrayLike, shared: ArrayLike | None, ids: ArrayLike, *, backend: str | None = None) -> jax.Array:
    """DeepSeek V4.1's sum, in bf16: each part is rounded to bf16, and added in f32 by ascending id, and `shared` last.

    Args:
        parts: [..., k, H], already weighted.
        shared: None, or [..., H].
        ids: Integers [..., k]. A part whose id is -1 is left out, whatever it holds.
        backend: "xla" or "triton"; by default the fastest.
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
    return over_shards(shard, "*h", parts=(parts, "*_h"), shared=(shared, "*h"), ids=(ids, "*_"))


def _combine_shard(target: Target, _: Axes, parts: jax.Array, shared: jax.Array | None, ids: jax.Array) -> jax.Array:
    *leading, k, width = parts.shape
    tokens = math.prod(leading)
    positions = jnp.arange(tokens * k, dtype=jnp.int32).reshape(tokens, k)
    rows = parts.reshape(tokens * k, width), positions, ids.reshape(tokens, k).astype(jnp.int32), None
    extra = None if shared is None else shared.reshape(tokens, width)
    y = target.run("combine", *lax.stop_gradient((*rows, extra)), dtype=BF16).reshape(*leading, width)
    smooth = jnp.where(ids[..., None] >= 0, parts.astype(F32), 0).sum(-2)
    return straight_through(y, smooth if shared is None else smooth + shared.astype(F32))
