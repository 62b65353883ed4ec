"""The unrounded layer, whose derivative `straight_through` gives to the rounded one."""

import jax
import jax.numpy as jnp

from jaxq.formats.dtypes import F32
from jaxq.formats.qarray import Operand
from jaxq.ops.experts.activation import clamp
from jaxq.ops.experts.reference import order_slots, unsort
from jaxq.ops.experts.variants import ExpertVariant
from jaxq.ops.experts.weights import Experts
from jaxq.ops.matmul.gradient import smooth_linear
from jaxq.runtime.groups import Groups


def smooth_moe(experts: Experts, x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    def product(rows: jax.Array, w: Operand, bias: jax.Array | None, groups: Groups) -> jax.Array:
        return smooth_linear(rows, rows, w, bias, groups)

    order, positions, groups = order_slots(ids, len(experts))
    variant, x = experts.variant, x.astype(F32)
    factors = jnp.where(positions >= 0, weights.astype(F32), 0).reshape(-1, 1)[order]
    gate_up = product(x[order // max(ids.shape[1], 1)], experts.gate_up, experts.gate_up_bias, groups)
    hidden = smooth_gated(gate_up[:, 0], gate_up[:, 1], factors if variant.weighs_hidden else None, variant)
    parts = product(hidden, experts.down, experts.down_bias, groups)
    return unsort(parts if variant.weighs_hidden else parts * factors, positions).sum(1)


def smooth_gated(gate: jax.Array, up: jax.Array, route_weight: jax.Array | None, variant: ExpertVariant) -> jax.Array:
    """The same without rounding, and in a form whose derivative does not overflow."""
    gate, up = clamp(gate.astype(F32), up.astype(F32), variant.limit)
    hidden = gate * jax.nn.sigmoid(variant.slope * gate) * (up + variant.offset)
    return hidden if route_weight is None else route_weight * hidden
