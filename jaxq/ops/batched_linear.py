"""`batched_linear`."""

import functools
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxq.formats.format import Format, get_format
from jaxq.formats.qarray import QArray
from jaxq.ops import arguments
from jaxq.ops.dispatch import Target, target_for
from jaxq.ops.linear import linear_on
from jaxq.ops.quantize import quantize_on
from jaxq.ops.sharded import warn_of_auto_axes
from jaxq.reference.linear import Operand


def batched_linear(
    x: ArrayLike,
    w: ArrayLike | QArray,
    *,
    out_dtype: DTypeLike | None = None,
    out_format: str | Format | None = None,
    backend: str | None = None,
) -> Any:
    """`y[..., g, :] = x[..., g, :] @ w[g].T`, summed in f32 and rounded once.

    Args:
        x: [..., G, D].
        w: [G, R, D], floating point or quantized.
        out_dtype: f32, f16 or bf16; by default x's.
        out_format: Quantizes the rounded result, as [..., G * R], and returns that QArray.
        backend: "xla", "triton" or "mosaic"; by default the fastest.
    """
    x = arguments.array("x", x, min_ndim=2)
    w = arguments.operand("w", w)
    if w.ndim != 3 or (w.shape[0], w.shape[2]) != x.shape[-2:]:
        raise ValueError(f"x has shape {x.shape} and w {w.shape}, but they must be [..., G, D] and [G, R, D]")
    out_dtype = arguments.out_dtype_for(out_dtype, x)
    out_format = None if out_format is None else get_format(out_format)
    if out_format and w.shape[0] * w.shape[1] % out_format.codes_per_byte:
        raise ValueError(f"w has shape {w.shape}, but {out_format.name} packs two codes to a byte; make G * R even")
    warn_of_auto_axes("batched_linear", backend, w)
    return _batched_linear(target_for("batched_linear", backend, x, w), out_dtype, out_format, x, w)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _batched_linear(
    target: Target, out_dtype: np.dtype[Any], out_format: Format | None, x: jax.Array, w: Operand
) -> Operand:
    y = linear_on(target, None, out_dtype, False, x, w, None, None)
    if out_format is None:
        return y
    rows = y.reshape(*y.shape[:-2], w.shape[0] * w.shape[1])
    return quantize_on(target.beside_a_product("quantize"), out_format, None, rows, None, None)
