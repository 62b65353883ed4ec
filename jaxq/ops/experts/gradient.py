"""The unrounded layer, whose derivative `straight_through` gives to the rounded one."""

import functools

import jax
import jax.numpy as jnp

from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.qarray import Operand
from jaxq.ops.experts.activation import clamp
from jaxq.ops.experts.reference import order_slots, sort_keys, unsort
from jaxq.ops.experts.variants import ExpertVariant
from jaxq.ops.experts.weights import Experts
from jaxq.ops.matmul.gradient import smooth_linear
from jaxq.ops.matmul.ragged import gradient as ragged
from jaxq.ops.matmul.ragged.rows import Rows
from jaxq.runtime.dispatch import Target
from jaxq.runtime.gradients import only_derivative
from jaxq.runtime.groups import Groups


def smooth_moe(target: Target, experts: Experts, x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    if ids.size and ragged.has_kernels(target, x, experts.gate_up, experts.down):
        layer, like = functools.partial(_on_kernels, target), jax.ShapeDtypeStruct(x.shape, BF16)
        return only_derivative(layer, like, experts, x, ids, weights).astype(F32)
    return _in_f32(experts, x, ids, weights)


def _on_kernels(target: Target, experts: Experts, x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    """The routing weights always multiply the input of `down`, whose result the backward pass then does not need."""
    variant, rows = experts.variant, Rows.of_keys(sort_keys(ids, len(experts)), len(experts))
    one_by_one = rows._replace(positions=rows.positions.reshape(-1, 1))
    factors = ragged.from_tokens(weights.astype(F32).reshape(-1, 1), one_by_one)

    @jax.checkpoint  # So that nothing between the products is kept in f32.
    def activate(gate_up: jax.Array, bias: jax.Array | None, factors: jax.Array) -> jax.Array:
        gate, up = jnp.split(ragged.biased(gate_up, bias, rows), 2, 1)
        return smooth_gated(gate, up, factors, variant).astype(BF16)

    gate_up = ragged.smooth_product(target, ragged.from_tokens(x, rows), experts.gate_up, rows)
    parts = ragged.smooth_product(target, activate(gate_up, experts.gate_up_bias, factors), experts.down, rows)
    parts = ragged.biased(parts, experts.down_bias, rows, None if variant.weighs_hidden else factors)
    return ragged.to_tokens(parts.astype(BF16), rows)


def _in_f32(experts: Experts, x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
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
    """The activation without rounding, and in a form whose derivative does not overflow."""
    gate, up = clamp(gate.astype(F32), up.astype(F32), variant.limit)
    hidden = gate * jax.nn.sigmoid(variant.slope * gate) * (up + variant.offset)
    return hidden if route_weight is None else route_weight * hidden
