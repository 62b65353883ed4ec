"""Which products the packed kernel takes, and how they are put to it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import scales
from jaxq.formats.dtypes import BF16, E2M1, F32, FP8_DTYPES
from jaxq.formats.epilogue import epilogue
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import Operand, QArray
from jaxq.gpu.mosaic.scheduler import Schedule
from jaxq.gpu.mosaic.tiling import CHUNK, Tiling
from jaxq.ops.matmul.mosaic.packed import tiles
from jaxq.ops.matmul.mosaic.packed.fp8_blocks import Fp8Blocks
from jaxq.ops.matmul.mosaic.packed.interpreted import Interpreted
from jaxq.ops.matmul.mosaic.packed.kernel import matmul
from jaxq.ops.matmul.mosaic.packed.mainloop import X_PIECE, Share
from jaxq.ops.matmul.mosaic.packed.mma import MOST_ROWS, FewRows
from jaxq.ops.matmul.mosaic.packed.wgmma import ManyRows
from jaxq.ops.matmul.product import Product, Side
from jaxq.ops.matmul.reference import result_shape
from jaxq.runtime.device import Device
from jaxq.runtime.groups import Groups
from jaxq.runtime.shapes import pad_to, round_up

_STORED_TOGETHER = 4  # Columns of the result.


def cannot_run(x: Operand, w: Operand, *_args: Any, device: Device, **_options: Any) -> str | None:
    if not isinstance(w, QArray):
        return "needs quantized weights"
    format, width = w.format, w.format.block[1]
    if isinstance(x, QArray):
        blocks = (x.format, (1, CHUNK)), (format, (CHUNK, CHUNK))
        if not all(each.block == block and each.element != E2M1 and not each.two_level for each, block in blocks):
            return (
                "needs bf16 activations, or FP8 in 1x128 by 128x128 blocks, or one FP8 matrix scaled by tensor or row"
            )
    elif x.dtype != BF16:
        return f"needs bf16 or FP8 activations, not {x.dtype}"
    elif format.scale_dtype == F32 and (width not in (None, CHUNK) or format.element == E2M1):
        return f"needs f32 scales to be those of FP8, in blocks {CHUNK} wide"
    elif width not in (None, 16, 32, 64, 128):
        return f"needs blocks whose width is a power of two from 16 to 128, not {width}"
    return cannot_pack(w.shape[-1], device)


def cannot_pack(k: int, device: Device) -> str | None:
    if k % X_PIECE:
        return f"needs K to be a multiple of {X_PIECE}, not {k}"
    return None if device.runs_mosaic_ptx else "needs jax 0.11 for packed weights"


def linear(
    x: Operand,
    w: QArray,
    bias: jax.Array | None,
    groups: Groups | None,
    *,
    out_dtype: np.dtype[Any],
    fast_accum: bool,
    device: Device,
    tile: Tiling | None = None,
) -> jax.Array:
    del fast_accum  # Scales that change along K need the sum in f32.
    product, is_fp8 = Product.of(x, w, bias, groups), isinstance(x, QArray)
    tile = tile or tiles.choose(product, device)
    shares = (Interpreted, Fp8Blocks, Fp8Blocks) if is_fp8 else (Interpreted, FewRows, ManyRows)
    product = dataclasses.replace(product, x=_as_bytes(product.x, is_fp8), w=_as_bytes(product.w, is_fp8))
    out = multiply(product, shares, tile, F32 if out_dtype in FP8_DTYPES else out_dtype, device)
    out = out.reshape(result_shape(x, w, groups))
    return epilogue(out, jnp.float32(1), None, out_dtype) if out_dtype in FP8_DTYPES else out


def multiply(
    product: Product, shares: Sequence[type[Share]], tile: Tiling, out_dtype: np.dtype[Any], device: Device
) -> jax.Array:
    """`shares` are for the interpreter, for few rows and for many."""
    (m, n, k), (interpreted, few, many) = product.sizes, shares
    method = interpreted if device.interprets else few if tile.m <= MOST_ROWS else many
    columns = round_up(n, tile.n if device.interprets else _STORED_TOGETHER)
    if product.bias is not None:
        product = dataclasses.replace(product, bias=pad_to(product.bias, (len(product.bias), columns)))
    schedule = Schedule(m, columns, k, tile, device.cores, product.batch, product.groups)
    product = _in_whole_tiles(product, tile) if device.interprets else product
    return matmul(product, method, schedule, out_dtype, device.interprets)[..., :n]


def _as_bytes(side: Side, scales_in_f32: bool) -> Side:
    if side.format is None:
        return side
    block_scales = side.block_scales
    if block_scales is not None and block_scales.dtype != F32:
        block_scales = lax.bitcast_convert_type(block_scales, np.uint8)
        if scales_in_f32:
            block_scales = scales.multiplier(block_scales, None, side.format, PORTABLE)
            side = dataclasses.replace(side, format=dataclasses.replace(side.format, scale_dtype=F32, rule="amax"))
    return dataclasses.replace(side, values=lax.bitcast_convert_type(side.values, np.uint8), block_scales=block_scales)


def _in_whole_tiles(product: Product, tile: Tiling) -> Product:
    """The copy engine fills a tile with zeros past an array's edge. The interpreter does not."""
    (m, n, k), x, w = product.sizes, product.x.values, product.w.values
    depth = round_up(k, tile.k)
    x = pad_to(x, (1, (m + tile.m) * product.x_members, depth))
    w = pad_to(w, (len(w), round_up(n, tile.n), depth * w.shape[2] // k))
    return dataclasses.replace(
        product, x=dataclasses.replace(product.x, values=x), w=dataclasses.replace(product.w, values=w)
    )
