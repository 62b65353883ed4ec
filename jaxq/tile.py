"""`quantize`, `dequantize` and `fake_quantize` for a tile inside your own Pallas kernel.

They give the bits that the ops give for the tile as a whole array, so per-tensor and global scales are the
tile's own. E8M0 scales are `uint8` here, since Triton has no such type.

By default they use integer arithmetic, which runs through Triton and in the interpreter alike. `ptx=True`
uses NVIDIA's instructions: the same bits, several times sooner, but only through Triton.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxq.formats import blocks
from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format, get_format
from jaxq.formats.primitives import PORTABLE, Primitives
from jaxq.formats.qarray import QArray
from jaxq.formats.scales import fixed_scale
from jaxq.runtime import arguments

__all__ = ["dequantize", "fake_quantize", "quantize"]


def quantize(
    x: jax.Array,
    format: str | Format,
    *,
    scale: jax.Array | float | None = None,
    mask: jax.Array | None = None,
    ptx: bool = False,
) -> QArray:
    """Codes and scales for a tile [rows, columns]. Elements where `mask` is False count as zero."""
    format = get_format(format)
    x, outer = _prepare(x, format, scale, mask, ptx)
    codes, scales = blocks.quantize(x, outer, None, format, _primitives(ptx))
    # Triton cannot reshape to a scalar, but can sum to one.
    global_scale = jnp.sum(outer) if outer is not None and format.two_level else None
    return QArray(codes, scales, global_scale, format, x.dtype)


def dequantize(q: QArray, dtype: DTypeLike | None = None, *, ptx: bool = False) -> jax.Array:
    """The values of a tile from `quantize`, or of `QArray(codes, scales, global_scale, format)` from loaded tiles."""
    dtype = arguments.dtype("dtype", q.source_dtype if dtype is None else dtype)
    global_scale = None if q.global_scale is None else jnp.broadcast_to(q.global_scale, (1,) * q.ndim)
    return blocks.dequantize(q.codes, q.scales, global_scale, get_format(q.format), dtype, _primitives(ptx))


def fake_quantize(
    x: jax.Array,
    format: str | Format,
    *,
    scale: jax.Array | float | None = None,
    mask: jax.Array | None = None,
    dtype: DTypeLike | None = None,
    ptx: bool = False,
) -> jax.Array:
    """`dequantize(quantize(x, format), dtype)`, without the packing."""
    format = get_format(format)
    x, outer = _prepare(x, format, scale, mask, ptx)
    dtype = arguments.dtype("dtype", x.dtype if dtype is None else dtype)
    return blocks.fake_quantize(x, outer, None, format, dtype, _primitives(ptx))


def _prepare(
    x: jax.Array, format: Format, scale: jax.Array | float | None, mask: jax.Array | None, ptx: bool
) -> tuple[jax.Array, jax.Array | None]:
    x = arguments.quantizable(arguments.array("x", x, min_ndim=2), format)
    if mask is not None:
        x = jnp.where(mask, x, 0)
    scale = arguments.scale("scale", scale, format)
    if scale is not None:
        return x, fixed_scale(jnp.full((1,) * x.ndim, scale, F32))
    return x, blocks.outer_scale(x, format, _primitives(ptx)) if format.has_outer_scale else None


def _primitives(ptx: bool) -> Primitives:
    if not ptx:
        return PORTABLE
    from jaxq.gpu.triton.ptx import PTX  # A JAX release may lack Pallas Triton.

    return PTX
