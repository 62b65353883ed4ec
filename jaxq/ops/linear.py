"""`linear`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq.formats.format import F32, FP8_DTYPES, WIDE_DTYPES, Format, get_format
from jaxq.formats.qarray import QArray
from jaxq.ops import arguments
from jaxq.ops.dispatch import Target, target_for
from jaxq.ops.quantize import quantize_on
from jaxq.ops.sharded import Axes, over_shards, warn_of_auto_axes
from jaxq.reference.gradients import straight_through
from jaxq.reference.groups import Groups
from jaxq.reference.linear import Operand, epilogue, smooth_linear


def linear(
    x: ArrayLike | QArray,
    w: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    *,
    act_format: str | Format | None = None,
    act_scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    fast_accum: bool = False,
    backend: str | None = None,
) -> jax.Array:
    """`x @ w.T + bias`, summed in f32 and rounded once. It is differentiable in whichever are not QArrays.

    Args:
        x: [..., K], floating point or quantized.
        w: [N, K], floating point or quantized.
        bias: [N].
        act_format: Quantizes x on the way in, with a straight-through gradient.
        act_scale: A fixed scale for that, as `quantize` takes it.
        out_dtype: f32, f16, bf16, E4M3 or E5M2; FP8 saturates. By default x's type, or bf16 for a QArray.
        fast_accum: Lets Hopper's FP8 tensor cores keep the whole sum, in about 14 bits, and not add it into
            f32 every 128 of K.
        backend: "xla", "triton" or "mosaic"; by default the fastest.
    """
    x, w = arguments.operand("x", x), arguments.operand("w", w)
    arguments.weight_for(x, w)
    bias = arguments.bias_for(bias, w)
    if act_format is not None:
        if isinstance(x, QArray):
            raise TypeError(f"x is already quantized to {x.format.name}; leave act_format out")
        act_format = get_format(act_format)
        x, act_scale = arguments.quantizable(x, act_format), arguments.scale("act_scale", act_scale, act_format)
    elif act_scale is not None:
        raise ValueError("act_scale is the scale for act_format; pass act_format too")
    out_dtype = arguments.out_dtype_for(out_dtype, x, WIDE_DTYPES + FP8_DTYPES)
    warn_of_auto_axes("linear", backend, w)
    return linear_on(
        target_for("linear", backend, x, w), act_format, out_dtype, bool(fast_accum), x, w, bias, act_scale
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def linear_on(
    target: Target,
    act_format: Format | None,
    out_dtype: np.dtype[Any],
    fast_accum: bool,
    x: Operand,
    w: Operand,
    bias: jax.Array | None,
    act_scale: jax.Array | None,
    groups: Groups | None = None,
) -> jax.Array:
    """Any product that `reference.linear` knows."""
    rounded_x = x
    if act_format is not None:
        rounded_x = quantize_on(target.beside_a_product("quantize"), act_format, None, x, act_scale, None)

    def shard(axes: Axes, x: Operand, rounded_x: Operand, w: Operand, bias: Any, groups: Groups | None) -> jax.Array:
        def product(bias: jax.Array | None, dtype: np.dtype[Any]) -> jax.Array:
            frozen = lax.stop_gradient((rounded_x, w, bias))
            y = target.run("linear", *frozen, groups, out_dtype=dtype, fast_accum=fast_accum)
            return straight_through(y, smooth_linear(x, rounded_x, w, bias, groups))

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
        x=(x, rows),
        rounded_x=(rounded_x, rows),
        w=(w, weight),
        bias=(bias, weight[:-1]),
        groups=(groups, ""),
    )
