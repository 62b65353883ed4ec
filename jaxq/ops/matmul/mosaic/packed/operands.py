"""Puts operands in the form that the packed kernel's mainloops read."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import scales
from jaxq.formats.dtypes import BF16, E4M3, F16, F32, FP8_DTYPES
from jaxq.formats.format import Format
from jaxq.formats.minifloat import widen
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import QArray
from jaxq.gpu.mosaic.tiling import Tiling
from jaxq.ops.matmul.mosaic.packed.decode import Decoder
from jaxq.ops.matmul.product import Product, Side
from jaxq.ops.matmul.rebasing import rebased
from jaxq.ops.quantize.reference import dequantize, parts
from jaxq.runtime.shapes import pad_to, round_up


def as_bytes(side: Side, scales_in_f32: bool = False) -> Side:
    assert side.format
    block_scales = side.block_scales
    if block_scales is not None and block_scales.dtype.itemsize == 1:
        block_scales = lax.bitcast_convert_type(block_scales, np.uint8)
        if scales_in_f32:
            block_scales = scales.multiplier(block_scales, None, side.format, PORTABLE)
            side = dataclasses.replace(side, format=dataclasses.replace(side.format, scale_dtype=F32, rule="amax"))
    return dataclasses.replace(side, values=lax.bitcast_convert_type(side.values, np.uint8), block_scales=block_scales)


def is_exact_in_bf16(format: Format) -> bool:
    """But for a scale of the tensor or the row, which can wait for the sum."""
    if format.block[1] is None:
        return format.element in FP8_DTYPES
    return not format.has_wide_scales and format.codes.range.fraction_bits <= 3


def in_bf16(x: QArray) -> Side:
    side, (codes, block_scales, _) = Side.of(x, ()), parts(x)
    if side.block_scales is None:
        values = widen(codes).astype(BF16)
    else:
        values = dequantize(codes, block_scales, None, format=x.format, dtype=BF16)
    return Side(values.reshape(1, -1, x.shape[-1]), None, side.row_scales, None)


def outgrows_f16(format: Format) -> bool:
    """Whether its block scales have more exponents than f16."""
    return format.block[1] is not None and format.scale_dtype != E4M3


def within_f16(w: Side) -> Side:
    assert w.format
    top, height = Decoder(w.format, F16).headroom, w.format.block[0] or 1
    if w.format.has_wide_scales:
        format = dataclasses.replace(w.format, scale_dtype=F32)
        w = dataclasses.replace(w, block_scales=widen(w.block_scales), format=format)
    block_scales, row_scales = rebased(w.block_scales, top, height, w.values.shape[1])
    return dataclasses.replace(w, block_scales=block_scales, row_scales=row_scales)


def transposed(w: Side) -> Side:
    """The codes stay where they are. Scales that go into the values are repeated, to one for each of the new K."""
    assert w.format
    if w.block_scales is None:
        return dataclasses.replace(w, is_transposed=True)
    block_scales, (height, width) = w.block_scales, w.format.block
    if block_scales.dtype != F32:
        block_scales, height = jnp.repeat(block_scales, height or 1, 1)[:, : w.values.shape[1]], 1
    format = dataclasses.replace(w.format, block=(width, height))
    return dataclasses.replace(w, block_scales=block_scales.mT, format=format, is_transposed=True)


def in_two_matrices(product: Product) -> Product:
    """The halves of w's rows, which are gate and up. Nothing moves."""

    def halved(leaf: jax.Array) -> jax.Array:
        return leaf if leaf.shape[1] == 1 else leaf.reshape(2, -1, *leaf.shape[2:])

    w, bias = jax.tree.map(halved, (product.w, product.bias))
    return dataclasses.replace(product, w=w, bias=bias)


def in_whole_tiles(product: Product, tile: Tiling) -> Product:
    """TMA fills a tile with zeros past an array's edge. The interpreter does not."""
    (m, n, k), x, w = product.sizes, product.x, product.w
    columns, depth = round_up(n, tile.n), round_up(k, tile.k)
    rows, length = (depth, columns) if w.is_transposed else (columns, depth)
    x = dataclasses.replace(x, values=pad_to(x.values, (1, (m + tile.m) * product.x_members, depth)))
    w = dataclasses.replace(w, values=pad_to(w.values, (len(w.values), rows, length // w.codes_per_byte)))
    fusion = product.fusion
    if fusion.residual is not None:
        fusion = dataclasses.replace(fusion, residual=pad_to(fusion.residual, (m, 1, columns)))
    return dataclasses.replace(product, x=x, w=w, fusion=fusion)
