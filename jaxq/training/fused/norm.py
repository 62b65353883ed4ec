"""RMSNorm, whose backward pass keeps only its input and a factor for each row."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.formats.bits import from_bits, magnitude
from jaxq.formats.minifloat import widen
from jaxq.formats.typing import PyTree
from jaxq.runtime.gradients import split_as, split_of
from jaxq.training.fused import producers
from jaxq.training.fused.casting import shared_input
from jaxq.training.gradient import refuse_tangents
from jaxq.training.layer import Layer
from jaxq.training.rounded import SharedInput


def rms_norm(layer: Layer, x: jax.Array, scale: jax.Array, eps: float) -> SharedInput:
    """One read of x finds both the factors and the amax, and XLA can join it to what makes x."""
    wide, wide_scale = widen(lax.stop_gradient(x)), _as_a_row(widen(lax.stop_gradient(scale)), x)
    factors = lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)
    peaks = magnitude(from_bits(magnitude(wide * wide_scale).max(-1, keepdims=True, initial=0)) * factors)
    values = _normed(split_of(scale), x, factors, scale)
    return shared_input(layer, values, producers.normed, (x, factors, scale), peaks)


def _as_a_row(scale: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.expand_dims(scale, range(x.ndim - 1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normed(_scale_spec: jax.P, x: jax.Array, factors: jax.Array, scale: jax.Array) -> jax.Array:
    return producers.normed(widen(x), factors, _as_a_row(widen(scale), x))[0].astype(x.dtype)


def _forward(scale_spec: jax.P, *operands: jax.Array) -> tuple[jax.Array, PyTree]:
    refuse_tangents(operands)  # A second derivative would take the factors for constants.
    return _normed(scale_spec, *operands), operands


def _backward(scale_spec: jax.P, operands: PyTree, g: jax.Array) -> tuple[jax.Array, None, jax.Array]:
    x, factors, scale = operands
    unit, g = x.astype(factors.dtype) * factors, g.astype(factors.dtype)
    d_unit = g * _as_a_row(scale.astype(factors.dtype), x)
    dx = factors * (d_unit - unit * (d_unit * unit).mean(-1, keepdims=True))
    d_scale = (g * unit).sum(range(x.ndim - 1)).astype(scale.dtype)
    return dx.astype(x.dtype), None, split_as(d_scale, scale_spec)


_normed.defvjp(_forward, _backward)
