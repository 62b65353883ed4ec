"""Quantization of a tile, written once for the reference, our kernels and users' kernels.

Arrays are [..., rows, columns]. E8M0 scales are `uint8` here, since Triton has no such type.

`outer` is an f32 scale that was settled outside the tile, shaped to broadcast against its scales: the
global scale of a two-level format, else the scale itself. Formats with `has_outer_scale` need it.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats import scales
from jaxq.formats.bits import INFINITY, infinity_to_nan, magnitude
from jaxq.formats.dtypes import E8M0, F16
from jaxq.formats.format import Format
from jaxq.formats.minifloat import round_stochastically
from jaxq.formats.primitives import Primitives

WITHIN_BLOCK = (-3, -1)


def quantize(
    x: jax.Array, outer: jax.Array | None, noise: jax.Array | None, format: Format, primitives: Primitives
) -> tuple[jax.Array, jax.Array]:
    """The codes, packed, and the scales."""
    codes, block_scales = encode(x, outer, noise, format, primitives)
    return format.codes.pack(codes), block_scales


def encode(
    x: jax.Array, outer: jax.Array | None, noise: jax.Array | None, format: Format, primitives: Primitives
) -> tuple[jax.Array, jax.Array]:
    """The same, unpacked."""
    codes, block_scales = _encode(x, _spread(outer), noise, format, primitives)
    return join(codes, x.shape), block_scales.squeeze(WITHIN_BLOCK)


def dequantize(
    codes: jax.Array,
    block_scales: jax.Array,
    global_scale: jax.Array | None,
    format: Format,
    dtype: np.dtype,
    primitives: Primitives,
) -> jax.Array:
    return decode(format.codes.unpack(codes), block_scales, global_scale, format, dtype, primitives)


def decode(
    codes: jax.Array,
    block_scales: jax.Array,
    global_scale: jax.Array | None,
    format: Format,
    dtype: np.dtype,
    primitives: Primitives,
) -> jax.Array:
    """The same, of unpacked codes."""
    element = format.codes
    multiplier = scales.multiplier(
        jnp.expand_dims(block_scales, WITHIN_BLOCK), _spread(global_scale), format, primitives
    )
    values = split(element.decode(codes, primitives), format.block)
    decoded = primitives.narrow(join(primitives.multiply(values, multiplier), codes.shape), dtype)
    if element.has_infinity:  # It must not saturate.
        infinite = join(magnitude(values) == INFINITY, codes.shape)
        return jnp.where(infinite, decoded * jnp.inf, decoded)
    return decoded


def fake_quantize(
    x: jax.Array,
    outer: jax.Array | None,
    noise: jax.Array | None,
    format: Format,
    dtype: np.dtype,
    primitives: Primitives,
) -> jax.Array:
    """`dequantize` of `quantize`, without the packing."""
    outer = _spread(outer)
    codes, block_scales = _encode(x, outer, noise, format, primitives)
    multiplier = scales.multiplier(block_scales, outer if format.two_level else None, format, primitives)
    values = primitives.multiply(format.codes.decode(codes, primitives), multiplier)
    return primitives.narrow(join(values, x.shape), dtype)


def outer_scale(x: jax.Array, format: Format, primitives: Primitives) -> jax.Array:
    """The scale of x as a whole or, for a per-row format, of each row. It has x's rank."""
    amax = scales.amax(primitives.widen(x), None if format.has_outer_scale else (-1,), finite_only=format.two_level)
    return scales.f32_scale(amax, format, primitives)


def split(x: jax.Array, block: tuple[int | None, int | None]) -> jax.Array:
    """[..., rows, columns] to [..., blocks down, rows, blocks across, columns], padding edge blocks with zeros."""
    *leading, rows, columns = x.shape
    height, width = max(1, min(block[0] or 1, rows)), max(1, min(block[1] or columns, columns))
    down, across = -(-rows // height), 1 if block[1] is None else -(-columns // width)
    if (down * height, across * width) != (rows, columns):
        x = jnp.pad(x, [(0, 0)] * len(leading) + [(0, down * height - rows), (0, across * width - columns)])
    return x.reshape(*leading, down, height, across, width)


def join(blocks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The inverse of `split`."""
    *leading, down, height, across, width = blocks.shape
    padded = blocks.reshape(*leading, down * height, across * width)
    return padded if padded.shape == shape else padded[..., : shape[-2], : shape[-1]]


def _spread(per_block: jax.Array | None) -> jax.Array | None:
    return None if per_block is None else jnp.expand_dims(per_block, WITHIN_BLOCK)


def _encode(
    x: jax.Array, outer: jax.Array | None, noise: jax.Array | None, format: Format, primitives: Primitives
) -> tuple[jax.Array, jax.Array]:
    """Unpacked codes and their scales, both in `split`'s shape."""
    element, values = format.codes, split(primitives.widen(x), format.block)
    amax = scales.amax(values, axis=WITHIN_BLOCK)
    if format.scale_dtype == E8M0:
        block_scales = scales.e8m0_scale(amax, format)
        scaled = primitives.multiply(scales.e8m0_reciprocal(block_scales), values)
    elif outer is None:
        block_scales = scales.wide_scale(amax, format, primitives, upwards=noise is not None)
        scaled = primitives.divide_by_scale(values, primitives.widen(block_scales), bounded=format.scale_dtype == F16)
    elif format.two_level:
        block_scales = scales.e4m3_scale(amax, outer, format, primitives, upwards=noise is not None)
        divisor = scales.multiplier(block_scales, outer, format, primitives)
        scaled = primitives.divide_by_scale(values, divisor, bounded=element.has_nan)
    else:  # This scale may not have seen the values, so it cannot carry their infinities.
        block_scales = outer
        scaled = primitives.divide_by_scale(infinity_to_nan(values), outer, bounded=True)
    if noise is not None:
        scaled = round_stochastically(scaled, split(noise, format.block), element.range)
    return element.encode(scaled, values, amax < INFINITY, primitives), block_scales
