"""The gradient in x: the packed kernel again, summing over w's rows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.bits import from_bits, to_bits
from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.minifloat import widen
from jaxq.formats.qarray import QArray
from jaxq.gpu.mosaic.tiling import K_BLOCK, Tiling
from jaxq.ops.matmul.mosaic.packed import operands, tiles
from jaxq.ops.matmul.mosaic.packed.linear import Mainloops, cannot_decode, cannot_pack, multiply
from jaxq.ops.matmul.mosaic.packed.transposed import TransposedMainloop
from jaxq.ops.matmul.product import Product, Side
from jaxq.ops.matmul.six_bits import without_fp6
from jaxq.runtime.device import Device
from jaxq.runtime.padding import Extent


def cannot_run(_g: jax.Array, w: QArray, *, device: Device) -> str | None:
    if not operands.is_exact_in_bf16(w.format) and (w.format.block, w.scales.dtype) != ((K_BLOCK, K_BLOCK), F32):
        return f"needs wide block scales to be f32, for {K_BLOCK}x{K_BLOCK}"
    return cannot_decode(w.format) or cannot_pack(w.shape[0], device) or cannot_pack(w.shape[1], device)


def transposed_linear(
    g: jax.Array, w: QArray, *, device: Device, tile: Tiling | None = None, extent: Extent | None = None
) -> jax.Array:
    rows, side = g.reshape(-1, g.shape[-1]), operands.transposed(operands.as_bytes(Side.of(without_fp6(w), ())))

    def product(rows: jax.Array, side: Side, dtype: np.dtype, extent: Extent | None = None) -> jax.Array:
        both = Product(Side.of(rows, ()), side, None, None, 1)
        parts, mainloops = tiles.parts_of_k(both), Mainloops(TransposedMainloop, TransposedMainloop)
        return multiply(both, mainloops, tile or tiles.choose(both, device, parts), dtype, device, parts, extent)

    if side.row_scales is None or side.row_scales.size == 1:
        out = product(rows, side, BF16, extent)
    else:  # Those scales change along the sum, so they go into g, which then takes two bf16 to hold.
        halves = product(_high_and_low(widen(rows) * side.row_scales), dataclasses.replace(side, row_scales=None), F32)
        out = (halves[: len(rows)] + halves[len(rows) :]).astype(BF16)
    return out.reshape(*g.shape[:-1], w.shape[1])


def _high_and_low(values: jax.Array) -> jax.Array:
    """One above the other. They add up to 16 bits of the values."""
    high = from_bits(to_bits(values) & -0x10000)
    return jnp.concatenate([high, jnp.where(jnp.isfinite(values), values - high, 0)]).astype(BF16)
