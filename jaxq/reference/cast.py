"""Quantizes a matrix and its transpose together, since the FP8 tensor cores sum only along rows."""

import jax

from jaxq.formats import blocks, scales
from jaxq.formats.bits import from_bits
from jaxq.formats.format import Format
from jaxq.formats.primitives import PORTABLE, Primitives

Parts = tuple[jax.Array, jax.Array]  # Codes and scales.


def maxima(
    x: jax.Array, needless: jax.Array | None, *, primitives: Primitives = PORTABLE
) -> tuple[jax.Array, jax.Array]:
    """The bits of the largest magnitude in each row, [M, 1], and column, [1, N]; or any, if `needless` > 0."""
    del needless
    wide = primitives.widen(x)
    return scales.amax(wide, (1,)), scales.amax(wide, (0,))


def cast(
    x: jax.Array,
    outers: tuple[jax.Array | None, jax.Array | None],
    *,
    formats: tuple[Format | None, Format | None],
    measures: bool,
    primitives: Primitives = PORTABLE,
) -> tuple[Parts | None, Parts | None, jax.Array | None]:
    """x in the first format and its transpose in the second, each with its outer scale, and x's amax, [1, 1]."""
    first = second = None
    if formats[0] is not None:
        first = blocks.quantize(x, outers[0], None, formats[0], primitives)
    if first and formats[1] and formats[0] == formats[1] and formats[1].block[0] == formats[1].block[1]:
        second = first[0].T, first[1].T if first[1].size > 1 else first[1]
    elif formats[1] is not None:
        second = blocks.quantize(x.T, outers[1], None, formats[1], primitives)
    return first, second, from_bits(scales.amax(primitives.widen(x))) if measures else None
