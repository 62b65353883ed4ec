"""`dequantize`."""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxq.formats.qarray import QArray
from jaxq.ops import arguments
from jaxq.ops.dispatch import Target, target_for
from jaxq.ops.sharded import Axes, over_shards
from jaxq.reference.quantize import parts


def dequantize(q: QArray, dtype: DTypeLike | None = None, *, backend: str | None = None) -> jax.Array:
    """`code * (scale * global_scale)` in f32, then rounded to `dtype`, saturating.

    Args:
        q: What to decode.
        dtype: f32, f16 or bf16. By default the type that was quantized or, after `from_parts`, bf16.
        backend: "xla" or "triton"; by default the fastest.
    """
    q = arguments.qarray("q", q)
    dtype = arguments.dtype("dtype", q.source_dtype if dtype is None else dtype)
    return _dequantize(target_for("dequantize", backend, q), dtype, q)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _dequantize(target: Target, dtype: np.dtype[Any], q: QArray) -> jax.Array:
    def shard(_: Axes, q: QArray) -> jax.Array:
        return target.run("dequantize", *parts(q), format=q.format, dtype=dtype).reshape(q.shape)

    return over_shards(shard, "*", q=(lax.stop_gradient(q), "*"))
