"""The last step of every product, in the reference and in each kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.dtypes import FP8_DTYPES, largest


def epilogue(sums: jax.Array, scale: jax.Array, bias: jax.Array | None, dtype: np.dtype) -> jax.Array:
    """Scales, shifts and rounds f32 sums, here and in every matmul kernel."""
    y = sums * scale if bias is None else sums * scale + bias
    if dtype in FP8_DTYPES:  # Bare casts disagree: on overflow XLA's gives NaN, and Triton's makes infinity finite.
        top = largest(dtype)
        y = jnp.where(jnp.abs(y) < jnp.inf, jnp.clip(y, -top, top), jnp.nan)
    return y.astype(dtype)


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return gate * lax.logistic(gate) * up
