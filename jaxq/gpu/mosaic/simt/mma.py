"""A product of two bf16 tiles on `mma`, in the fragments that `fragments.py` draws.

A sum does not care in which order K comes, so long as both operands agree. Each thread has eight neighbours along it,
which it can load at once: four for one instruction, and four for the next.
"""

import itertools

import jax
import jax.numpy as jnp

from jaxq.formats.dtypes import BF16, F32
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.simt import words
from jaxq.gpu.mosaic.simt.evaluator import apply
from jaxq.gpu.mosaic.simt.interpreted import InterpretedCta
from jaxq.gpu.mosaic.simt.layout import REGISTER, Layout, Place, Places, bits
from jaxq.gpu.mosaic.simt.tile import Tile

DEPTH = 32  # Of which K is a multiple.
_WARPS, _QUAD, _IN_QUAD = (6, 5), (4, 3, 2), (1, 0)


def layouts(m: int, n: int, k: int) -> tuple[Layout, Layout, Layout]:
    """Of [m, k], [n, k] and their product [m, n], on one warpgroup."""

    def axis(length: int, *lowest: Place) -> Places:
        return (REGISTER,) * (bits(length) - len(lowest)) + lowest

    rows, depth = axis(m, *_WARPS, REGISTER, *_QUAD), axis(k, *_IN_QUAD, *[REGISTER] * 3)
    return Layout((rows, depth)), Layout((axis(n, *_QUAD), depth)), Layout((rows, axis(n, *_IN_QUAD, REGISTER)))


def multiply(a: Tile, b: Tile) -> Tile:
    """`a @ b.T` in f32, where a has 64 rows."""
    cta, (m, k), n = a.cta, a.layout.shape, b.layout.shape[0]
    layout = layouts(m, n, k)[2]
    if isinstance(cta, InterpretedCta):
        return apply(cta, _products_and_sum, a, b).moved(layout)
    in_row, code = k // 8, [f"mov.f32 $sums[{index}], 0f00000000;" for index in range(n // 2)]
    for first, eight in itertools.product(range(0, in_row, 2), range(n // 8)):
        sums = ptx.vector_of(f"$sums[{half * n // 4 + 2 * eight + one}]" for half in (0, 1) for one in (0, 1))
        left = ptx.vector_of(f"$a[{half * in_row + first + step}]" for step in (0, 1) for half in (0, 1))
        right = ptx.vector_of(f"$b[{eight * in_row + first + step}]" for step in (0, 1))
        code.append(f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {sums}, {left}, {right}, {sums};")
    pairs = {name: words.packed(cta, tile.registers, BF16, 2) for name, tile in (("a", a), ("b", b))}
    return Tile(cta, layout, F32, ptx.run("\n".join(code), {"sums": ptx.fragment_like(n // 2, F32)}, **pairs)[0])


def _products_and_sum(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a.astype(F32)[:, None] * b.astype(F32)[None], -1)
