"""Which products the packed kernel takes, and how they are put to it."""

import dataclasses
import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.dtypes import BF16, E8M0, F16, F32, FP8_DTYPES, INT4
from jaxq.formats.epilogue import epilogue
from jaxq.formats.format import Format
from jaxq.formats.minifloat import widen
from jaxq.formats.qarray import Operand, QArray
from jaxq.gpu.mosaic.epilogue.registers import COLUMN_MULTIPLE
from jaxq.gpu.mosaic.fragments import SWIZZLE_BYTES
from jaxq.gpu.mosaic.scheduler import PairScheduler, SplitKScheduler, TileScheduler
from jaxq.gpu.mosaic.tiling import K_BLOCK, Tiling
from jaxq.ops.matmul.mosaic.packed import decode, operands, tiles
from jaxq.ops.matmul.mosaic.packed.casting import CastingMainloop
from jaxq.ops.matmul.mosaic.packed.fp8_blocks import Fp8BlocksMainloop, TmaFp8BlocksMainloop
from jaxq.ops.matmul.mosaic.packed.interpreted import InterpretedMainloop
from jaxq.ops.matmul.mosaic.packed.kernel import matmul
from jaxq.ops.matmul.mosaic.packed.mainloop import Mainloop
from jaxq.ops.matmul.mosaic.packed.mma import MOST_ROWS, MmaMainloop
from jaxq.ops.matmul.mosaic.packed.wgmma import WgmmaMainloop
from jaxq.ops.matmul.mosaic.packed.wide import WideMainloop
from jaxq.ops.matmul.product import Product
from jaxq.ops.matmul.reference import Fusion, epilogue_in_xla, result_shape
from jaxq.ops.matmul.six_bits import without_fp6
from jaxq.runtime.device import Device
from jaxq.runtime.groups import Groups
from jaxq.runtime.padding import Extent
from jaxq.runtime.shapes import round_up

K_MULTIPLE = SWIZZLE_BYTES // BF16.itemsize
_MOST_FP6_ROWS = 256


class Mainloops(NamedTuple):
    few_rows: type[Mainloop]
    many_rows: type[Mainloop]
    interpreted: type[Mainloop] = InterpretedMainloop


def cannot_run(
    x: Operand, w: Operand, _bias: object, groups: Groups | None, *, device: Device, **_options: object
) -> str | None:
    undecoded = cannot_decode(w.format) if isinstance(w, QArray) else None
    return cannot_take(x, w, groups) or undecoded or cannot_pack(w.shape[-1], device)


def cannot_take(x: Operand, w: Operand, groups: Groups | None) -> str | None:
    """These operands as they are."""
    if isinstance(w, QArray):
        return _cannot_cut(w.shape[-1]) or (None if _are_fp8_blocks(x, w) else _cannot_pair(x, w.format, groups))
    if groups is None:
        return "needs quantized weights"
    is_alike = not isinstance(x, QArray) and x.dtype == w.dtype and w.dtype in (BF16, F16)
    return _cannot_cut(w.shape[-1]) if is_alike else "needs wide experts and their activations in one 16-bit type"


def cannot_decode(format: Format) -> str | None:
    width = format.block[1]
    if format.element not in decode.DECODERS:
        return f"cannot decode {format.element}"
    if format.has_wide_scales and format.element != INT4 and (width not in (None, K_BLOCK) or format.codes.bits < 8):
        return f"needs wide scales to be those of INT4, or of FP8 in blocks {K_BLOCK} wide"
    if format.element == INT4 and not (format.has_wide_scales and width != 16):
        return "needs INT4 to have wide scales, for 32 values or more"
    if width not in (None, 16, 32, 64, 128):
        return f"needs blocks whose width is a power of two from 16 to 128, not {width}"
    return None


def cannot_pack(k: int, device: Device) -> str | None:
    return _cannot_cut(k) or (None if device.runs_mosaic_ptx else "needs jax 0.11 for packed weights")


def linear(
    x: Operand,
    w: Operand,
    bias: jax.Array | None,
    groups: Groups | None,
    *,
    out_dtype: np.dtype,
    fast_accum: bool,
    device: Device,
    tile: Tiling | None = None,
    fusion: Fusion | None = None,
    extent: Extent | None = None,
) -> jax.Array:
    del fast_accum  # Scales that change along K need the sum in f32.
    # Only `mma`'s mainloop reads 6-bit codes. With enough rows, a copy is sooner than its many low tiles.
    is_few = groups.height <= MOST_ROWS if groups else math.prod(x.shape[: 1 - w.ndim]) <= _MOST_FP6_ROWS
    if device.interprets or not is_few:
        w = without_fp6(w)
    product = product_of(x, w, bias, groups)
    parts = tiles.parts_of_k(product)
    if fusion:
        product = _fused(product, fusion, parts)
    tile = tile or tiles.choose(product, device, parts)
    if _scales_outgrow_x(product, tile):
        product = dataclasses.replace(product, w=operands.within_f16(product.w))
    mainloops = _mainloops(product, tile)
    out = multiply(product, mainloops, tile, F32 if out_dtype in FP8_DTYPES else out_dtype, device, parts, extent)
    out = out.reshape(*result_shape(x, w, groups)[:-1], -1)
    return epilogue(out, jnp.float32(1), None, out_dtype) if out_dtype in FP8_DTYPES else out


def product_of(x: Operand, w: Operand, bias: jax.Array | None, groups: Groups | None) -> Product:
    """With its operands as the mainloops read them."""
    product, is_fp8 = Product.of(x, w, bias, groups), _are_fp8_blocks(x, w)
    left, right = product.x, operands.as_bytes(product.w, is_fp8) if product.w.format else product.w
    if isinstance(x, QArray):
        left = operands.as_bytes(left, is_fp8) if is_fp8 else operands.in_bf16(x)
    return dataclasses.replace(product, x=left, w=right)


def multiply(
    product: Product,
    mainloops: Mainloops,
    tile: Tiling,
    out_dtype: np.dtype,
    device: Device,
    parts: int = 1,
    extent: Extent | None = None,
) -> jax.Array:
    """[M, batch, N], with K in so many parts."""
    (m, n, k), mainloop = product.sizes, mainloops.few_rows if tile.m <= MOST_ROWS else mainloops.many_rows
    in_kernel, columns = product if parts == 1 else product.bare(), round_up(n, COLUMN_MULTIPLE)
    if device.interprets:
        in_kernel = operands.in_whole_tiles(in_kernel, tile)
        mainloop, columns = mainloops.interpreted, round_up(n, tile.n)
    if parts == 1:
        kind = PairScheduler if product.fusion.is_gated else TileScheduler
        scheduler = kind(m, columns, k, tile, device.sm_count, product.batch, product.groups, extent)
        return matmul(in_kernel, mainloop, scheduler, out_dtype, device.interprets)[..., :n]
    scheduler = SplitKScheduler(m, columns, k, tile, device.sm_count, parts, extent=extent)
    sums = matmul(in_kernel, mainloop, scheduler, F32, device.interprets)[..., :n]
    return _joined(sums, product, out_dtype)


def _mainloops(product: Product, tile: Tiling) -> Mainloops:
    if product.w.format is None:
        return Mainloops(WideMainloop, WideMainloop)
    if product.x.format is None:
        return Mainloops(CastingMainloop if product.fusion.act_format else MmaMainloop, WgmmaMainloop)
    blocks = TmaFp8BlocksMainloop if TmaFp8BlocksMainloop.suits(product, tile) else Fp8BlocksMainloop
    return Mainloops(blocks, blocks)


def _scales_outgrow_x(product: Product, tile: Tiling) -> bool:
    """With few rows, f32 scales are applied to sums; and rows that the kernel casts are bf16."""
    format = product.w.format
    if format is None or product.x.values.dtype != F16 or product.fusion.act_format:
        return False
    return operands.outgrows_f16(format) and not (format.has_wide_scales and tile.m <= MOST_ROWS)


def _fused(product: Product, fusion: Fusion, parts: int) -> Product:
    if fusion.residual is not None:
        fusion = dataclasses.replace(fusion, residual=fusion.residual.reshape(product.sizes[0], 1, -1))
    if fusion.act_scale is not None:
        fusion = dataclasses.replace(fusion, act_scale=fusion.act_scale.reshape(1))
    product = dataclasses.replace(product, fusion=fusion)
    return operands.in_two_matrices(product) if fusion.is_gated and parts == 1 else product


def _joined(sums: jax.Array, product: Product, out_dtype: np.dtype) -> jax.Array:
    """Adds up the parts of K, in order, and ends as the kernel's epilogue would."""
    total = functools.reduce(operator.add, jnp.split(sums, sums.shape[1], 1))
    x_scales, w_scales, bias = product.x.row_scales, product.w.row_scales, product.bias
    scale = jnp.float32(1) if x_scales is None else x_scales.reshape(-1, 1, 1)
    scale = scale if w_scales is None else scale * w_scales[None]
    ending = epilogue if product.fusion.has_join else epilogue_in_xla  # So that it is one pass.
    return product.fusion.join(ending(total, scale, None if bias is None else widen(bias)[None], out_dtype))


def _are_fp8_blocks(x: Operand, w: Operand) -> bool:
    return (
        isinstance(x, QArray)
        and isinstance(w, QArray)
        and all(
            format.block == block and format.element in FP8_DTYPES and format.scale_dtype in (F32, E8M0)
            for format, block in ((x.format, (1, K_BLOCK)), (w.format, (K_BLOCK, K_BLOCK)))
        )
    )


def _cannot_cut(k: int) -> str | None:
    return f"needs K to be a multiple of {K_MULTIPLE}, not {k}" if k % K_MULTIPLE else None


def _cannot_pair(x: Operand, format: Format, groups: Groups | None) -> str | None:
    """These activations, with weights in this format."""
    if isinstance(x, QArray):
        is_exact = operands.is_exact_in_bf16(x.format)
        return (
            None
            if is_exact
            else "needs activations with wide block scales to be fp8_1x128, and weights then fp8_128x128"
        )
    if x.dtype not in (BF16, F16):
        return f"needs 16-bit or quantized activations, not {x.dtype}"
    if x.dtype == F16 and format.two_level and format.codes.bits > 4:
        return "needs bf16 activations for FP8 or FP6 under E4M3 scales"
    if x.dtype == F16 and groups and operands.outgrows_f16(format):
        return f"needs bf16 activations for experts in {format.name}"
    return None
