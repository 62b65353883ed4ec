"""The product `x @ w.T + bias`, summed in f32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.format import BF16, F32, FP8_DTYPES, largest
from jaxq.formats.minifloat import widen
from jaxq.formats.qarray import QArray
from jaxq.reference.gradients import straight_through
from jaxq.reference.groups import Groups, by_tile
from jaxq.reference.quantize import dequantize, parts

Operand = jax.Array | QArray


def linear(
    x: Operand, w: Operand, bias: jax.Array | None, groups: Groups | None, *, out_dtype: np.dtype[Any], fast_accum: bool
) -> jax.Array:
    """One of three products. A bias has w's shape, less K.

    Single: [..., K] with [N, K] to [..., N].
    Batched: [..., B, K] with [B, N, K] to [..., B, N].
    Grouped: [M, K] with [E, N, K] or [E, B, N, K] to [M, N] or [M, B, N]. Kernels leave other rows unwritten.
    """
    del fast_accum  # It allows a less accurate sum, and does not ask for one.
    return _extend(functools.partial(_single, out_dtype=out_dtype), x, w, bias, groups)


def smooth_linear(
    x: Operand, rounded_x: Operand, w: Operand, bias: jax.Array | None, groups: Groups | None
) -> jax.Array:
    """The f32 product of the values that `linear` saw, for its derivative."""
    x_values = _differentiable(rounded_x)
    if not isinstance(x, QArray):
        x_values = straight_through(x_values, x)
    return _extend(_smooth_single, x_values, w, bias, groups)


def result_shape(x: Operand, w: Operand, groups: Groups | None) -> tuple[int, ...]:
    return *x.shape[:-1], *(w.shape[1:-1] if groups else w.shape[-2:-1])


def _extend(
    single: Callable[..., jax.Array], x: Operand, w: Operand, bias: jax.Array | None, groups: Groups | None
) -> jax.Array:
    def batched(x: Operand, w: Operand, bias: jax.Array | None) -> jax.Array:
        if w.ndim == 2:
            return single(x, w, bias)
        # A scale for the whole stack becomes one for each member.
        members = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (w.shape[0], *leaf.shape[1:])), w)
        return jax.vmap(single, (None if groups else -2, 0, 0), -2)(x, members, bias)

    return by_tile(batched, x, (w, bias), groups) if groups else batched(x, w, bias)


def _single(x: Operand, w: Operand, bias: jax.Array | None, *, out_dtype: np.dtype[Any]) -> jax.Array:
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


def _smooth_single(x: jax.Array, w: Operand, bias: jax.Array | None) -> jax.Array:
    y = _dot(x, _differentiable(w))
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
