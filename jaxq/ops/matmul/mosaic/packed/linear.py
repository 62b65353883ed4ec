"""Which products the packed kernel takes, and how they are put to it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import scales
from jaxq.formats.dtypes import BF16, F32, FP8_DTYPES
from jaxq.formats.epilogue import epilogue
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import Operand, QArray
from jaxq.gpu.mosaic.epilogue.registers import COLUMN_MULTIPLE
from jaxq.gpu.mosaic.fragments import SWIZZLE_BYTES
from jaxq.gpu.mosaic.scheduler import TileScheduler
from jaxq.gpu.mosaic.tiling import K_BLOCK, Tiling
from jaxq.ops.matmul.mosaic.packed import decode, tiles
from jaxq.ops.matmul.mosaic.packed.fp8_blocks import Fp8BlocksMainloop
from jaxq.ops.matmul.mosaic.packed.interpreted import InterpretedMainloop
from jaxq.ops.matmul.mosaic.packed.kernel import matmul
from jaxq.ops.matmul.mosaic.packed.mainloop import Mainloop
from jaxq.ops.matmul.mosaic.packed.mma import MOST_ROWS, MmaMainloop
from jaxq.ops.matmul.mosaic.packed.wgmma import WgmmaMainloop
from jaxq.ops.matmul.product import Product, Side
from jaxq.ops.matmul.reference import result_shape
from jaxq.runtime.device import Device
from jaxq.runtime.groups import Groups
from jaxq.runtime.shapes import pad_to, round_up

_K_MULTIPLE = SWIZZLE_BYTES // BF16.itemsize


class Mainloops(NamedTuple):
    few_rows: type[Mainloop]
    many_rows: type[Mainloop]
    interpreted: type[Mainloop] = InterpretedMainloop


def cannot_run(x: Operand, w: Operand, *_args: object, device: Device, **_options: object) -> str | None:
    if not isinstance(w, QArray):
        return "needs quantized weights"
    format, width = w.format, w.format.block[1]
    if format.element not in decode.DECODERS:
        return f"cannot decode {format.element}"
    if isinstance(x, QArray):
        blocks = (x.format, (1, K_BLOCK)), (format, (K_BLOCK, K_BLOCK))
        if not all(each.block == block and each.codes_per_byte == 1 and not each.two_level for each, block in blocks):
            return (
                "needs bf16 activations, or FP8 in 1x128 by 128x128 blocks, or one FP8 matrix scaled by tensor or row"
            )
    elif x.dtype != BF16:
        return f"needs bf16 or FP8 activations, not {x.dtype}"
    elif format.scale_dtype == F32 and (width not in (None, K_BLOCK) or format.codes_per_byte > 1):
        return f"needs f32 scales to be those of FP8, in blocks {K_BLOCK} wide"
    elif width not in (None, 16, 32, 64, 128):
        return f"needs blocks whose width is a power of two from 16 to 128, not {width}"
    return cannot_pack(w.shape[-1], device)


def cannot_pack(k: int, device: Device) -> str | None:
    if k % _K_MULTIPLE:
        return f"needs K to be a multiple of {_K_MULTIPLE}, not {k}"
    return None if device.runs_mosaic_ptx else "needs jax 0.11 for packed weights"


def linear(
    x: Operand,
    w: QArray,
    bias: jax.Array | None,
    groups: Groups | None,
    *,
    out_dtype: np.dtype,
    fast_accum: bool,
    device: Device,
    tile: Tiling | None = None,
) -> jax.Array:
    del fast_accum  # Scales that change along K need the sum in f32.
    product, is_fp8 = Product.of(x, w, bias, groups), isinstance(x, QArray)
    tile = tile or tiles.choose(product, device)
    mainloops = Mainloops(Fp8BlocksMainloop, Fp8BlocksMainloop) if is_fp8 else Mainloops(MmaMainloop, WgmmaMainloop)
    product = dataclasses.replace(product, x=_as_bytes(product.x, is_fp8), w=_as_bytes(product.w, is_fp8))
    out = multiply(product, mainloops, tile, F32 if out_dtype in FP8_DTYPES else out_dtype, device)
    out = out.reshape(result_shape(x, w, groups))
    return epilogue(out, jnp.float32(1), None, out_dtype) if out_dtype in FP8_DTYPES else out


def multiply(product: Product, mainloops: Mainloops, tile: Tiling, out_dtype: np.dtype, device: Device) -> jax.Array:
    (m, n, k), mainloop = product.sizes, mainloops.few_rows if tile.m <= MOST_ROWS else mainloops.many_rows
    columns = round_up(n, COLUMN_MULTIPLE)
    if device.interprets:
        product, mainloop, columns = _in_whole_tiles(product, tile), mainloops.interpreted, round_up(n, tile.n)
    scheduler = TileScheduler(m, columns, k, tile, device.sm_count, product.batch, product.groups)
    return matmul(product, mainloop, scheduler, out_dtype, device.interprets)[..., :n]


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
    """TMA fills a tile with zeros past an array's edge. The interpreter does not."""
    (m, n, k), x, w = product.sizes, product.x.values, product.w.values
    depth = round_up(k, tile.k)
    x = pad_to(x, (1, (m + tile.m) * product.x_members, depth))
    w = pad_to(w, (len(w), round_up(n, tile.n), depth * w.shape[2] // k))
    return dataclasses.replace(
        product, x=dataclasses.replace(product.x, values=x), w=dataclasses.replace(product.w, values=w)
    )
