"""Quantization of whole arrays: the shared tile arithmetic, with the array as one tile."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import blocks, scales
from jaxq.formats.bits import from_bits
from jaxq.formats.format import E8M0, Format
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import QArray


def amax(x: jax.Array) -> jax.Array:
    """The largest magnitude, with x's rank."""
    return from_bits(scales.amax(PORTABLE.widen(x)))


def outer_scale(x: jax.Array, *, format: Format) -> jax.Array:
    return blocks.outer_scale(x, format, PORTABLE)


def quantize(
    x: jax.Array, outer: jax.Array | None, noise: jax.Array | None, *, format: Format
) -> tuple[jax.Array, jax.Array]:
    return blocks.quantize(x, outer, noise, format, PORTABLE)


def dequantize(
    codes: jax.Array, block_scales: jax.Array, global_scale: jax.Array | None, *, format: Format, dtype: np.dtype[Any]
) -> jax.Array:
    return blocks.dequantize(codes, block_scales, global_scale, format, dtype, PORTABLE)


def fake_quantize(
    x: jax.Array,
    outer: jax.Array | None,
    noise: jax.Array | None,
    *,
    format: Format,
    dtype: np.dtype[Any],
    tile: tuple[int, int] | None = None,
) -> jax.Array:
    if tile is not None:
        outer = tile_scales(x, format, tile)
    return blocks.fake_quantize(x, outer, noise, format, dtype, PORTABLE)


def tile_scales(x: jax.Array, format: Format, tile: tuple[int, int]) -> jax.Array:
    """A global scale for each tile of a matrix, repeated for each of the tile's blocks."""
    tops = scales.amax(blocks.split(PORTABLE.widen(x), tile), blocks.WITHIN_BLOCK, finite_only=True)
    per_tile = scales.f32_scale(tops, format, PORTABLE).squeeze(blocks.WITHIN_BLOCK)
    for axis, (repeats, count) in enumerate(zip(format.scales_shape(tile), format.scales_shape(x.shape), strict=True)):
        per_tile = lax.slice_in_dim(jnp.repeat(per_tile, min(repeats, count), axis), 0, count, axis=axis)
    return per_tile


def parts(q: QArray) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """A QArray as `dequantize` takes it: of one rank, at least 2, and with E8M0 scales as bytes."""
    global_scale = q.global_scale
    if global_scale is not None:
        global_scale = global_scale.reshape(global_scale.shape + (1,) * (max(q.ndim, 2) - global_scale.ndim))
    block_scales = lax.bitcast_convert_type(q.scales, jnp.uint8) if q.scales.dtype == E8M0 else q.scales
    return jnp.atleast_2d(q.codes), jnp.atleast_2d(block_scales), global_scale
