"""Rounds q, k and v ahead of the products, once for all the tiles that read them.

Results are [batch * heads, tokens, width], with the tokens padded to whole tiles.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref

from jaxq.formats import blocks
from jaxq.formats.dtypes import BF16, E4M3, F32
from jaxq.formats.format import Format
from jaxq.formats.primitives import Primitives
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import simt
from jaxq.gpu.mosaic.fragments import SWIZZLE_BYTES
from jaxq.gpu.mosaic.indices import split
from jaxq.gpu.mosaic.ptx import THREADS
from jaxq.gpu.mosaic.simt import REGISTER, Layout, Window
from jaxq.gpu.mosaic.simt.layout import bits
from jaxq.ops.attention.mosaic import order
from jaxq.ops.attention.reference import Operands
from jaxq.ops.attention.rounding import TILE, Rounding, outer_scale, round_tile
from jaxq.runtime.device import Device
from jaxq.runtime.shapes import pad_to, round_up

SHARED_SCALE, V_SCALE, _SCALES = TILE, TILE + 1, TILE + 32  # TMA fills stages that lie a multiple of 128 bytes apart.
_AHEAD = 2**21  # Few CTAs fit an SM, so each fetches for one that is so many values on.


class Fp8(NamedTuple):
    """Rows of codes are at least one swizzled span apart.

    Attributes:
        q: E4M3.
        q_scales: f32 [batch * heads, ...], with one for each token.
        k: E4M3, dealt out.
        v: E4M3 [batch * heads, tiles * width, TILE]: each tile transposed, as FP8's `wgmma` needs.
        scales: f32 [batch * heads, tiles, 160]: each key's in their own order, then the one that they all share or
            else 0, and then v's.
    """

    q: jax.Array
    q_scales: jax.Array
    k: jax.Array
    v: jax.Array
    scales: jax.Array


def to_fp8(operands: Operands, rounding: Rounding, device: Device) -> Fp8:
    def by_token(
        run: int, primitives: Primitives, tile: jax.Array, least: jax.Array | None = None
    ) -> Sequence[jax.Array]:
        outer = outer_scale(tile, least, rounding.qk, primitives)
        codes, scales = blocks.encode(tile, outer, None, rounding.qk, primitives)
        return order.dealt(codes, run), scales.T

    def transposed(primitives: Primitives, tile: jax.Array) -> Sequence[jax.Array]:
        return blocks.encode(tile.T, None, None, rounding.v, primitives)

    (q, k, v, *common), width = operands, operands.q.shape[3]
    height = 32 * THREADS // width  # Tokens share no scale, and small CTAs hide more latency.
    cast, rows = functools.partial(_cast, device=device), Layout.strided((height, width), THREADS, 16)
    results = [((height, max(width, SWIZZLE_BYTES)), E4M3), ((1, height), F32)]
    q, q_scales = cast("q", functools.partial(by_token, order.AS_GIVEN), q, (), rows, results)
    k, k_scales = cast("k", functools.partial(by_token, order.FOR_FP8), k, common, rows, results)
    v, v_scales = cast("v", transposed, v, (), _in_squares(width), [((width, TILE), E4M3), ((1, 1), F32)])
    k_scales = k_scales.reshape(len(k), -1, TILE)
    shared = jnp.where((k_scales == k_scales[..., :1]).all(2, keepdims=True), k_scales[..., :1], 0)
    scales = jnp.concatenate([k_scales, shared, v_scales], 2)
    return Fp8(q, q_scales, k, v, pad_to(scales, (*scales.shape[:2], _SCALES)))


def to_16_bits(operands: Operands, rounding: Rounding | None, device: Device) -> Sequence[jax.Array]:
    """Rounded values in bf16, with the keys dealt out. Unrounded ones stay [batch, tokens, heads * width]."""
    if rounding is None:
        return [each.reshape(*each.shape[:2], -1) for each in operands[:3]]

    def by_token(
        run: int, format: Format, primitives: Primitives, tile: jax.Array, least: jax.Array | None = None
    ) -> Sequence[jax.Array]:
        return [order.dealt(round_tile(tile, least, format, BF16, primitives), run)]

    def by_column(format: Format, primitives: Primitives, tile: jax.Array) -> Sequence[jax.Array]:
        return [order.dealt(round_tile(tile.T, None, format, BF16, primitives).T, order.FOR_BLOCKS)]

    (q, k, v, *common), width = operands, operands.q.shape[3]
    cast = functools.partial(_cast, results=[((TILE, width), BF16)], device=device)
    rows = Layout.strided((TILE, width), 2 * width, 8)
    return [
        *cast("q", functools.partial(by_token, order.AS_GIVEN, rounding.qk), q, (), rows),
        *cast("k", functools.partial(by_token, order.FOR_BLOCKS, rounding.qk), k, common, rows),
        *cast("v", functools.partial(by_column, rounding.v), v, (), _in_squares(width)),
    ]


def _in_squares(width: int) -> Layout:
    """Each thread has 8x8 values, and a warp 64 tokens."""
    top, eight = bits(width), (REGISTER,) * 3
    return Layout(((top, 4, 3, 2, *eight), (*range(top - 1, 4, -1), 1, 0, *eight)))


def _cast(
    name: str,
    of_tile: Callable[..., Sequence[jax.Array]],
    x: jax.Array,
    common: Sequence[jax.Array | None],
    layout: Layout,
    results: Sequence[tuple[tuple[int, int], np.dtype]],
    *,
    device: Device,
) -> list[jax.Array]:
    """`common` has any centre and least scale, and `results` are the room for what one tile gives."""
    (batch, tokens, heads, width), primitives = x.shape, simt.primitives_for(device)
    rows, threads = layout.shape[0], 2 ** sum(isinstance(place, int) for place in layout.places)
    tiles = round_up(tokens, TILE) // rows
    programs, ahead = batch * tiles * heads, _AHEAD // (rows * width)

    def centred(tile: jax.Array, centre: jax.Array | None = None, *least: jax.Array) -> Sequence[jax.Array]:
        return of_tile(primitives, tile if centre is None else primitives.widen(tile) - centre, *least)

    def locate(x_gmem: Ref, program: jax.Array) -> tuple[Window, jax.Array, jax.Array]:
        """Its tile, its head among all of the batch's, and its number."""
        index, head = split(program, heads)
        sequence, number = split(index, tiles)
        height = tokens - number * rows if tokens % TILE else None
        return Window(x_gmem, sequence * tokens + number * rows, head * width, height), sequence * heads + head, number

    def kernel(cta: simt.Cta, program: jax.Array, inputs: PyTree, out_refs: Sequence[Ref]) -> None:
        x_gmem, common_gmem = inputs
        window, head, number = locate(x_gmem, program)
        tile = simt.load(cta, window, layout)
        of_head = [
            simt.load(cta, Window(gmem, head), Layout(((), columns)))
            for gmem, columns in zip(common_gmem, (layout.axes[1], ()), strict=False)
        ]
        if ahead < programs:
            cta.when(program + ahead < programs, lambda: simt.prefetch(cta, locate(x_gmem, program + ahead)[0], layout))
        for ref, result in zip(out_refs, simt.apply(cta, centred, tile, *of_head), strict=True):
            simt.store(Window(ref, (head * tiles + number) * result.layout.shape[0]), result)

    return simt.launch(
        kernel,
        (x.reshape(batch, tokens, heads * width), jax.tree.leaves(common)),
        [jax.ShapeDtypeStruct((batch * heads, tiles * down, across), dtype) for (down, across), dtype in results],
        name=f"attention_cast_{name}",
        programs=programs,
        device=device,
        threads=threads,
    )
