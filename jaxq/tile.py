"""`quantize`, `dequantize` and `fake_quantize` for a tile inside your own Pallas kernel.

They give the bits that the ops give for the tile as a whole array, so per-tensor and global scales are the
tile's own. E8M0 scales are `uint8` here, since Pallas has no such type.

In a Mosaic GPU kernel, say where the tile's values lie. `layout="strided"` is for a tile that was loaded, and
`layout="wgmma"` for an accumulator or an operand of `wgmma`. On a CPU it changes nothing, so the kernel can be
interpreted.

Otherwise they use integer arithmetic, which runs through Triton and in the interpreter alike. `ptx=True`
uses NVIDIA's instructions there: the same bits, several times sooner, but only through Triton.
"""

from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxq.formats import blocks
from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format, get_format
from jaxq.formats.primitives import PORTABLE, Primitives
from jaxq.formats.qarray import QArray
from jaxq.formats.scales import fixed_scale
from jaxq.formats.typing import PyTree
from jaxq.runtime import arguments
from jaxq.runtime.device import device_for

__all__ = ["dequantize", "fake_quantize", "quantize"]

Layout = Literal["strided", "wgmma"]


def quantize(
    x: jax.Array,
    format: str | Format,
    *,
    scale: jax.Array | float | None = None,
    mask: jax.Array | None = None,
    layout: Layout | None = None,
    ptx: bool = False,
) -> QArray:
    """Quantizes a tile inside a Pallas kernel.

    Args:
        x: The tile, `[rows, columns]`.
        format: A name or a `Format`. For FP6, or for 4 bits in the "wgmma" layout, use `fake_quantize`.
        scale: A fixed per-tensor scale or, for NVFP4, global scale. By default it is the tile's own.
        mask: Elements where this is False count as zero, as those beyond an array's edge should.
        layout: In a Mosaic GPU kernel, "strided" or "wgmma". Elsewhere None.
        ptx: In a Triton kernel, whether to use NVIDIA's instructions.

    Returns:
        The tile's codes and scales, to store. E8M0 scales are `uint8`.

    Example:
        ```python
        from jax.experimental import pallas as pl

        def kernel(x_ref, codes_ref, scales_ref):
            q = jaxq.tile.quantize(x_ref[...], "mxfp4")
            codes_ref[...], scales_ref[...] = q.codes, q.scales

        parts = jax.ShapeDtypeStruct((16, 16), jnp.uint8), jax.ShapeDtypeStruct((16, 1), jnp.uint8)
        codes, scales = pl.pallas_call(kernel, parts, interpret=True)(jnp.ones((16, 32)))
        ```
    """
    known = _storable(get_format(format), layout)

    def of_tile(primitives: Primitives, x: jax.Array, scale: jax.Array | None) -> QArray:
        outer = _outer_scale(x, scale, known, primitives)
        codes, scales = blocks.quantize(x, outer, None, known, primitives)
        # Triton cannot reshape to a scalar, but can sum to one.
        return QArray(codes, scales, jnp.sum(outer) if outer is not None and known.two_level else None, known, x.dtype)

    return _run(of_tile, layout, ptx, *_checked(x, known, scale, mask))


def dequantize(
    q: QArray, dtype: DTypeLike | None = None, *, layout: Layout | None = None, ptx: bool = False
) -> jax.Array:
    """Decodes a quantized tile inside a Pallas kernel.

    Args:
        q: The result of `quantize`, or `QArray(codes, scales, global_scale, format)` of tiles that you loaded.
        dtype: f32, bf16 or f16; by default q's `source_dtype`.
        layout: As for `quantize`.
        ptx: As for `quantize`.

    Returns:
        The values, `[rows, columns]`.

    Example:
        ```python
        from jax.experimental import pallas as pl

        def kernel(codes_ref, scales_ref, y_ref):
            q = jaxq.QArray(codes_ref[...], scales_ref[...], None, jaxq.get_format("mxfp4"))
            y_ref[...] = jaxq.tile.dequantize(q, y_ref.dtype)

        codes, scales = jnp.zeros((16, 16), jnp.uint8), jnp.full((16, 1), 127, jnp.uint8)
        y = pl.pallas_call(kernel, jax.ShapeDtypeStruct((16, 32), jnp.float32), interpret=True)(codes, scales)
        ```
    """
    known = _storable(get_format(q.format), layout)
    wide = arguments.dtype("dtype", q.source_dtype if dtype is None else dtype)

    def of_tile(primitives: Primitives, q: QArray) -> jax.Array:
        global_scale = None if q.global_scale is None else jnp.broadcast_to(q.global_scale, (1,) * q.ndim)
        return blocks.dequantize(q.codes, q.scales, global_scale, known, wide, primitives)

    return _run(of_tile, layout, ptx, q)


def fake_quantize(
    x: jax.Array,
    format: str | Format,
    *,
    scale: jax.Array | float | None = None,
    mask: jax.Array | None = None,
    dtype: DTypeLike | None = None,
    layout: Layout | None = None,
    ptx: bool = False,
) -> jax.Array:
    """Rounds a tile inside a Pallas kernel to the values that a format can hold, without packing them.

    It gives `dequantize(quantize(x, format), dtype)`, and takes every format in every layout.

    Args:
        x: The tile, `[rows, columns]`.
        format: A name or a `Format`.
        scale: As for `quantize`.
        mask: As for `quantize`.
        dtype: f32, bf16 or f16; by default x's.
        layout: As for `quantize`.
        ptx: As for `quantize`.

    Returns:
        The rounded values, `[rows, columns]`.

    Example:
        ```python
        from jax.experimental import pallas as pl

        def kernel(x_ref, y_ref):
            y_ref[...] = jaxq.tile.fake_quantize(jnp.maximum(x_ref[...], 0), "mxfp4")

        x = jnp.ones((16, 32))
        y = pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)
        ```
    """
    known = get_format(format)
    x, scale = _checked(x, known, scale, mask)
    wide = arguments.dtype("dtype", x.dtype if dtype is None else dtype)

    def of_tile(primitives: Primitives, x: jax.Array, scale: jax.Array | None) -> jax.Array:
        return blocks.fake_quantize(x, _outer_scale(x, scale, known, primitives), None, known, wide, primitives)

    return _run(of_tile, layout, ptx, x, scale)


def _storable(format: Format, layout: Layout | None) -> Format:
    if format.codes.bits == 6:
        raise ValueError(f"{format.name}'s packed codes do not fill a power of two of bytes; use fake_quantize")
    if layout == "wgmma" and format.codes_per_byte > 1:
        raise ValueError(f"{format.name}'s packed codes have no 'wgmma' layout; use fake_quantize, or a strided tile")
    return format


def _checked(
    x: jax.Array, format: Format, scale: jax.Array | float | None, mask: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    x = arguments.quantizable(arguments.array("x", x, min_ndim=2), format)
    return x if mask is None else jnp.where(mask, x, 0), arguments.scale("scale", scale, format)


def _outer_scale(x: jax.Array, scale: jax.Array | None, format: Format, primitives: Primitives) -> jax.Array | None:
    if scale is not None:
        return fixed_scale(jnp.full((1,) * x.ndim, scale, F32))
    return blocks.outer_scale(x, format, primitives) if format.has_outer_scale else None


def _run(function: Callable[..., PyTree], layout: Layout | None, ptx: bool, *args: PyTree) -> PyTree:
    """The back ends are imported late, since a JAX release may lack one."""
    if layout not in (None, *get_args(Layout)):
        raise ValueError(f"layout is {layout!r}; pass 'strided' or 'wgmma' in a Mosaic GPU kernel, and else None")
    if layout is not None and not device_for().interprets:
        from jaxq.gpu.mosaic.simt.warpgroup import Warpgroup

        return Warpgroup(args[0].shape, layout == "wgmma").apply(function, *args)
    if layout is None and ptx:
        from jaxq.gpu.triton.ptx import PTX

        return function(PTX, *args)
    return function(PORTABLE, *args)
