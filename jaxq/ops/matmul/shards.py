"""What every product does on each device: round x, run a kernel, and attach the derivative."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.epilogue import epilogue
from jaxq.formats.format import Format
from jaxq.formats.qarray import Operand
from jaxq.ops.matmul import fp8_copy, reference
from jaxq.ops.matmul.gradient import multiply_for, smooth_grouped, smooth_linear
from jaxq.ops.matmul.ragged import gradient as ragged
from jaxq.ops.quantize.api import quantize_on
from jaxq.runtime.dispatch import Target
from jaxq.runtime.gradients import straight_through
from jaxq.runtime.groups import Groups
from jaxq.runtime.partitioning import Axes, over_shards


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def linear_on(
    target: Target,
    act_format: Format | None,
    out_dtype: np.dtype,
    fast_accum: bool,
    x: Operand,
    w: Operand,
    bias: jax.Array | None,
    act_scale: jax.Array | None,
    groups: Groups | None = None,
    ends: jax.Array | None = None,
) -> jax.Array:
    """Any product that `reference.linear` knows. Given the groups' `ends`, their gradients may run on kernels."""
    rounded_x = x
    if act_format is not None:
        rounded_x = quantize_on(
            target.beside_a_product("quantize"), act_format, None, x, act_scale, None, target.extent
        )

    def shard(
        axes: Axes,
        x: Operand,
        rounded_x: Operand,
        w: Operand,
        bias: jax.Array | None,
        groups: Groups | None,
        ends: jax.Array | None,
    ) -> jax.Array:
        def product(bias: jax.Array | None, dtype: np.dtype) -> jax.Array:
            frozen = lax.stop_gradient((rounded_x, fp8_copy.for_many_rows(target, rounded_x, w), bias))
            y = target.run_within(
                target.extent, reference.linear, *frozen, groups, out_dtype=dtype, fast_accum=fast_accum
            )
            if ends is not None and out_dtype == BF16 and ragged.has_kernels(target, x, w):
                return straight_through(y, smooth_grouped(target, x, rounded_x, w, bias, ends))
            multiply = multiply_for(target, x, w, out_dtype)
            return straight_through(y, smooth_linear(x, rounded_x, w, bias, groups, multiply))

        if not axes("k"):
            return product(bias, out_dtype)
        total = axes.sum(product(axes.once(bias, "k"), F32), "k")
        return straight_through(epilogue(total, jnp.float32(1), None, out_dtype), total)

    rows, weight, result = (
        ("_k", "_nk", "_n") if groups else ("*k", "nk", "*n") if w.ndim == 2 else ("*gk", "gnk", "*gn")
    )
    return over_shards(
        shard,
        result,
        target,
        x=(x, rows),
        rounded_x=(rounded_x, rows),
        w=(w, weight),
        bias=(bias, weight[:-1]),
        groups=(groups, ""),
        ends=(ends, ""),
    )
