"""What a cast may compute on its way, value by value and in f32."""

import math

import jax
import jax.numpy as jnp
import numpy as np


def normed(x: jax.Array, factors: jax.Array, scale: jax.Array) -> list[jax.Array]:
    """Each row's factor comes last, so that the row's amax is known before it."""
    return [x * scale * factors]


def swiglu(gate: jax.Array, up: jax.Array, slope: float = 1) -> list[jax.Array]:
    return [gate * _sigmoid(gate, slope) * up]


def swiglu_gradients(g: jax.Array, gate: jax.Array, up: jax.Array, slope: float = 1) -> list[jax.Array]:
    """Those of gate and up."""
    sigmoid = _sigmoid(gate, slope)
    silu = gate * sigmoid
    return [g * up * (sigmoid + slope * silu * (1 - sigmoid)), g * silu]


def _sigmoid(x: jax.Array, slope: float) -> jax.Array:
    """In a kernel, `lax.logistic` takes several times the instructions."""
    return 1 / (1 + jnp.exp2(x * np.float32(-slope * math.log2(math.e))))
