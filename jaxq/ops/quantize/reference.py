"""Quantization of whole arrays: the shared tile arithmetic, with the array as one tile.

Rows of x beyond an `extent` count as zeros.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import blocks, scales
from jaxq.formats.bits import from_bits
from jaxq.formats.dtypes import E8M0
from jaxq.formats.format import Format
from jaxq.formats.primitives import PORTABLE, Primitives
from jaxq.formats.qarray import QArray
from jaxq.runtime.padding import Extent, cleared

Parts = tuple[jax.Array, jax.Array]  # Codes and scales.
Outers = tuple[jax.Array | None, jax.Array | None]  # The outer scales of a matrix and of its transpose.
# Makes f32 matrices, value by value, of f32 operands that are [M, N], [M, 1] or [1, N]. Zeros must give zeros.
Producer = Callable[..., Sequence[jax.Array]]


def amax(x: jax.Array, extent: Extent | None = None) -> jax.Array:
    """The largest magnitude, with x's rank."""
    return from_bits(scales.amax(PORTABLE.widen(cleared(x, extent))))


def outer_scale(x: jax.Array, extent: Extent | None = None, *, format: Format) -> jax.Array:
    return blocks.outer_scale(cleared(x, extent), format, PORTABLE)


def quantize(
    x: jax.Array, outer: jax.Array | None, noise: jax.Array | None, extent: Extent | None = None, *, format: Format
) -> tuple[jax.Array, jax.Array]:
    return blocks.quantize(cleared(x, extent), outer, noise, format, PORTABLE)


def dequantize(
    codes: jax.Array, block_scales: jax.Array, global_scale: jax.Array | None, *, format: Format, dtype: np.dtype
) -> jax.Array:
    return blocks.dequantize(codes, block_scales, global_scale, format, dtype, PORTABLE)


def fake_quantize(
    x: jax.Array,
    outer: jax.Array | None,
    noise: jax.Array | None,
    extent: Extent | None = None,
    *,
    format: Format,
    dtype: np.dtype,
    tile: tuple[int, int] | None = None,
) -> jax.Array:
    x = cleared(x, extent)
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


def maxima(
    x: jax.Array, needless: jax.Array | None, extent: Extent | None = None, *, primitives: Primitives = PORTABLE
) -> tuple[jax.Array, jax.Array]:
    """The bits of the largest magnitude in each row, [M, 1], and column, [1, N]; or any, if `needless` > 0."""
    del needless
    wide = primitives.widen(cleared(x, extent))
    return scales.amax(wide, (1,)), scales.amax(wide, (0,))


def cast(
    x: jax.Array,
    outers: Outers,
    extent: Extent | None = None,
    *,
    formats: tuple[Format | None, Format | None],
    measures: bool,
    primitives: Primitives = PORTABLE,
    reuses_codes: bool = True,
) -> tuple[Parts | None, Parts | None, jax.Array | None]:
    """x in the first format and its transpose in the second, each with its outer scale, and x's amax, [1, 1].

    Training needs both, since the FP8 tensor cores sum only along rows. Square blocks round both alike,
    so `reuses_codes` saves work and changes no bit.
    """
    x, first, second = cleared(x, extent), None, None
    if formats[0] is not None:
        first = blocks.quantize(x, outers[0], None, formats[0], primitives)
    if (
        reuses_codes
        and first
        and formats[1]
        and formats[0] == formats[1]
        and formats[1].block[0] == formats[1].block[1]
    ):
        second = first[0].T, first[1].T if first[1].size > 1 else first[1]
    elif formats[1] is not None:
        second = blocks.quantize(x.T, outers[1], None, formats[1], primitives)
    return first, second, from_bits(scales.amax(primitives.widen(x))) if measures else None


def itself(x: jax.Array) -> list[jax.Array]:
    """The producer of a matrix that is stored."""
    return [x]


def produced_maxima(
    operands: Sequence[jax.Array], *, producer: Producer, primitives: Primitives = PORTABLE
) -> list[tuple[jax.Array, jax.Array]]:
    """The `maxima` of each of the producer's matrices."""
    return [maxima(each, None) for each in producer(*map(primitives.widen, operands))]


def produced_cast(
    operands: Sequence[jax.Array],
    outers: Sequence[Outers],
    *,
    producer: Producer,
    formats: tuple[Format | None, Format | None],
) -> list[tuple[Parts | None, Parts | None]]:
    """The `cast` of each of the producer's matrices, which a kernel never stores."""
    matrices = producer(*map(PORTABLE.widen, operands))
    return [cast(*each, formats=formats, measures=False)[:2] for each in zip(matrices, outers, strict=True)]
