"""The product `x @ w.T + bias`, summed in f32."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.format import BF16, F32, FP8_DTYPES, largest
from jaxq.formats.minifloat import widen
from jaxq.formats.qarray import QArray
from jaxq.reference.gradients import straight_through
from jaxq.reference.quantize import dequantize, parts

Operand = jax.Array | QArray


def linear(x: Operand, w: Operand, bias: jax.Array | None, *, out_dtype: np.dtype[Any], fast_accum: bool) -> jax.Array:
    """[..., K] with [N, K] and [N] to [..., N]."""
    del fast_accum  # It allows a less accurate sum, and does not ask for one.
    (x_values, x_scale), (w_values, w_scale) = _factor(x), _factor(w)
    if x_values.dtype != w_values.dtype:
        x_values, w_values = widen(x_values), widen(w_values)
    leading = tuple(range(x.ndim - 1))
    scale = x_scale * jnp.expand_dims(w_scale[:, 0], leading)
    bias = None if bias is None else jnp.expand_dims(widen(bias), leading)
    # On a CPU, XLA lacks a bf16 dot for some layouts.
    sums = lax.platform_dependent(x_values, w_values, cpu=lambda x, w: _dot(widen(x), widen(w)), default=_dot)
    # Without the barrier, XLA would hand a consumer that widens the result its unrounded value.
    return lax.optimization_barrier(epilogue(sums, scale, bias, out_dtype))


def smooth_linear(x: Operand, rounded_x: Operand, w: Operand, bias: jax.Array | None) -> jax.Array:
    """The f32 product of the values that `linear` saw, for its derivative."""
    x_values = _differentiable(rounded_x)
    if not isinstance(x, QArray):
        x_values = straight_through(x_values, x)
    y = _dot(x_values, _differentiable(w))
    return y if bias is None else y + jnp.expand_dims(bias.astype(F32), tuple(range(y.ndim - 1)))


def epilogue(sums: jax.Array, scale: jax.Array, bias: jax.Array | None, dtype: np.dtype[Any]) -> jax.Array:
    """Scales, shifts and rounds f32 sums, here and in every matmul kernel."""
    y = sums * scale if bias is None else sums * scale + bias
    if dtype in FP8_DTYPES:  # Bare casts disagree: on overflow XLA's gives NaN, and Triton's makes infinity finite.
        top = largest(dtype)
        y = jnp.where(jnp.abs(y) < jnp.inf, jnp.clip(y, -top, top), jnp.nan)
    return y.astype(dtype)


def scales_after_sum(operand: Operand) -> bool:
    """Whether this is FP8 whose scale is the same all along K, so that a product can apply it last."""
    return isinstance(operand, QArray) and operand.format.block[1] is None


def _dot(x: jax.Array, w: jax.Array) -> jax.Array:
    return lax.dot_general(
        x, w, (((x.ndim - 1,), (1,)), ((), ())), precision=lax.Precision.HIGHEST, preferred_element_type=F32
    )


def _decode(q: QArray) -> jax.Array:
    return dequantize(*parts(lax.stop_gradient(q)), format=q.format, dtype=F32).reshape(q.shape)


def _differentiable(operand: Operand) -> jax.Array:
    return _decode(operand) if isinstance(operand, QArray) else operand.astype(F32)


def _factor(operand: Operand) -> tuple[jax.Array, jax.Array]:
    """Values to multiply, and the scale that is left to apply to each row."""
    if isinstance(operand, QArray) and scales_after_sum(operand):
        return widen(operand.codes).astype(BF16), operand.scales  # Exact, and not XLA's FP8 dot, which sums coarsely.
    return _decode(operand) if isinstance(operand, QArray) else operand, jnp.ones((1,) * operand.ndim, F32)
