"""The unrounded product, whose derivative `straight_through` gives to the rounded one."""

import jax
import jax.numpy as jnp

from jaxq.formats.dtypes import F32
from jaxq.formats.qarray import Operand, QArray
from jaxq.ops.matmul.reference import decode, dot, extend
from jaxq.runtime.gradients import straight_through
from jaxq.runtime.groups import Groups


def smooth_linear(
    x: Operand, rounded_x: Operand, w: Operand, bias: jax.Array | None, groups: Groups | None
) -> jax.Array:
    """The f32 product of the values that `linear` saw, for its derivative."""
    x_values = _differentiable(rounded_x)
    if not isinstance(x, QArray):
        x_values = straight_through(x_values, x)
    return extend(_smooth_single, x_values, w, bias, groups)


def _smooth_single(x: jax.Array, w: Operand, bias: jax.Array | None) -> jax.Array:
    y = dot(x, _differentiable(w))
    return y if bias is None else y + jnp.expand_dims(bias.astype(F32), tuple(range(y.ndim - 1)))


def _differentiable(operand: Operand) -> jax.Array:
    return decode(operand) if isinstance(operand, QArray) else operand.astype(F32)
