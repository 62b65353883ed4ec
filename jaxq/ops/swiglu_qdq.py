"""`swiglu_qdq`."""

import functools
import math
import numbers

import jax
from jax import lax
from jax.typing import ArrayLike

from jaxq.formats.minifloat import widen
from jaxq.ops import arguments
from jaxq.ops.dispatch import Target, target_for
from jaxq.ops.rows import as_rows
from jaxq.ops.sharded import Axes, over_shards
from jaxq.reference.gradients import straight_through
from jaxq.reference.swiglu import smooth_gated
from jaxq.reference.variants import ExpertVariant


def swiglu_qdq(
    gate: ArrayLike,
    up: ArrayLike,
    route_weight: ArrayLike | None = None,
    *,
    limit: float | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`act_qdq(bf16(route_weight * silu(gate) * up))`, in bf16, with the gradient of the unrounded SwiGLU.

    Args:
        gate: [..., I], with I a multiple of 32. It is rounded to bf16 first, and so is `up`.
        up: Of the same shape.
        route_weight: [...] or [..., 1]: a factor for each row.
        limit: Caps `gate` from above and clamps `up`; DeepSeek's is 10. None, or 0 or less, does neither.
        backend: "xla" or "triton"; by default the fastest.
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
        rounded = target.run("swiglu_qdq", *lax.stop_gradient(matrices), limit=limit)
        return straight_through(rounded, smooth_gated(*matrices, ExpertVariant(limit))).reshape(gate.shape)

    factor = None if route_weight is None else route_weight.reshape(gate.shape[:-1])
    return over_shards(shard, "*k", gate=(gate, "*k"), up=(up, "*k"), route_weight=(factor, "*"))
