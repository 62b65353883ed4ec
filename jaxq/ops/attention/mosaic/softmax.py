"""The softmax's steps on an accumulator. A thread has two of its rows, so a value for each row is a fragment of two."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax

from jaxq.formats import blocks
from jaxq.formats.bits import FRACTION_BITS, INFINITY, to_bits
from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.gpu.mosaic import ptx, simt
from jaxq.gpu.mosaic.fragments import QUAD
from jaxq.gpu.mosaic.ptx import THREADS, WARP
from jaxq.gpu.mosaic.simt import REGISTER, Layout, Tile, Window
from jaxq.gpu.mosaic.simt.evaluator import PTX
from jaxq.gpu.mosaic.simt.layout import bits
from jaxq.gpu.mosaic.tiling import WGMMA_M
from jaxq.ops.attention.mask import Mask
from jaxq.ops.attention.mosaic import order
from jaxq.ops.attention.reference import LEAST_TOP
from jaxq.ops.attention.rounding import scale_of_probabilities

_ROWS = 6, 5, REGISTER, 4, 3, 2  # As `simt.layout` has it.
_CHAINS = 2  # Of a reduction along each row, so that an instruction need not wait for the last.

fma = functools.partial(ptx.elementwise, "fma.rn.f32 $0, $1, $2, $3;")
exp2 = functools.partial(ptx.elementwise, "ex2.approx.ftz.f32 $0, $1;")


def for_both_rows(value: jax.Array | float) -> jax.Array:
    return ptx.as_fragment(jnp.full(2 * THREADS, value, F32))


def spread(rows: jax.Array, like: jax.Array) -> jax.Array:
    """Each row's value, in all of that row's registers of an accumulator."""
    return ptx.take([ptx.as_fragment(rows)], [register // 2 % 2 for register in range(like.size // THREADS)])


def own_rows(first: jax.Array) -> list[jax.Array]:
    """This thread's, in a warpgroup whose rows start at `first`."""
    thread = ptx.thread_index()
    return [first + (thread >> 5 << 4) + ((thread >> 2) & 7) + eight for eight in (0, 8)]


def load_rows(gmem: Ref, head: jax.Array, first: jax.Array) -> jax.Array:
    """From f32 [heads, ...]. Rows past the end repeat the last."""
    length = int(np.prod(gmem.shape[1:]))
    words = [ptx.load_bits(gmem, head * length + jnp.minimum(row, length - 1)) for row in own_rows(first)]
    return ptx.take([ptx.as_f32(each, F32) for each in words], range(2))


def store_rows(window: Window, rows: jax.Array) -> None:
    simt.store(window, Tile(_warpgroup(), Layout((_ROWS,)), F32, rows))


def store(window: Window, sums: jax.Array, run: int = order.AS_GIVEN) -> None:
    """In the type of the window's array. Rows that are keys which were dealt out go back to their places."""
    tile = _as_tile(sums, order.AS_GIVEN)
    simt.store(window, simt.apply(tile.cta, lambda x: order.gathered(x, run).astype(window.ref.dtype), tile))


def masked(scores: jax.Array, mask: Mask, first_query: jax.Array, first_key: jax.Array, run: int) -> jax.Array:
    """Minus infinity where a query does not see a key. A warpgroup that sees them all skips the work."""
    last = first_query + (WGMMA_M - 1)
    start, stop = mask.keys_of(last, last)[0], mask.keys_of(first_query, first_query)[1]
    sees_all = (last < mask.queries) & (start <= first_key) & (first_key + scores.size // WGMMA_M <= stop)

    def hide(scores: jax.Array) -> jax.Array:
        own_key, lines = first_key + (ptx.thread_index() & (QUAD - 1)) * run, [".reg .pred sees;"]
        bounds: dict[str, jax.Array] = {}
        for half, row in enumerate(own_rows(first_query)):
            start, stop = mask.keys_of(row, row)
            bounds |= {f"start{half}": start - own_key, f"stop{half}": stop - own_key}
        for register in range(scores.size // THREADS):
            key, half = order.key_of(register, run), register // 2 % 2
            lines.append(f"setp.gt.s32 sees, $stop{half}, {key};")
            lines.append("" if mask.behind is None else f"setp.le.and.s32 sees, $start{half}, {key}, sees;")
            lines.append(f"selp.f32 $scores[{register}], $scores[{register}], 0fFF800000, sees;")
        return ptx.run("\n".join(lines), {"scores": scores}, scores=scores, **bounds)[0]

    return ptx.as_fragment(lax.cond(sees_all, lambda scores: scores, hide, scores))


def largest(scores: jax.Array) -> jax.Array:
    """Of each row."""
    return over_the_quad(_maximum, _over_registers(_maximum, scores))


def largest_by_bits(scores: jax.Array) -> jax.Array:
    """The same. An integer maximum takes three values at once, but a row of negative scores needs a second pass."""

    def reduced(op: str) -> str:
        lines = []
        for half in (0, 1):
            first, second, *rest = (f"$scores[{i}]" for i in range(scores.size // THREADS) if i // 2 % 2 == half)
            lines.append(f"{op} row{half}, {first}, {second};")
            for a, b in zip(rest[::2], rest[1::2], strict=True):
                lines.append(f"{op} other, {a}, {b}; {op} row{half}, row{half}, other;")
        for distance, row in itertools.product((1, 2), ("row0", "row1")):
            lines.append(f"shfl.sync.bfly.b32 other, {row}, {distance}, {WARP - 1}, -1; {op} {row}, {row}, other;")
        return "\n".join(lines)

    code = f"""
    .reg .b32 row<2>, other; .reg .pred found;
    {reduced("max.s32")}
    mov.b32 $most[0], row0; mov.b32 $most[1], row1;
    or.b32 other, row0, row1; setp.ge.s32 found, other, 0; vote.sync.all.pred found, found, -1; @found bra.uni done;
    {reduced("min.u32")}
    slct.b32.s32 $most[0], $most[0], row0, $most[0]; slct.b32.s32 $most[1], $most[1], row1, $most[1];
    done:"""
    return ptx.run(code, {"most": ptx.fragment_like(2, F32)}, scores=scores)[0]


def top_of(largest: jax.Array, factor: jax.Array, headroom: int = 0) -> jax.Array:
    """The least whole number that no `score * factor - headroom` of a row exceeds."""
    code = f"fma.rp.f32 $0, $1, $2, {-headroom:.1f}; cvt.rpi.f32.f32 $0, $0; max.f32 $0, $0, {LEAST_TOP:.17e};"
    return ptx.elementwise(code, largest, factor)


def powers_of(scores: jax.Array, factor: jax.Array, top: jax.Array) -> jax.Array:
    return exp2(fma(scores, spread(factor, scores), spread(-top, scores)))


def own_sum(powers: jax.Array) -> jax.Array:
    """This thread's part of each row's."""
    return _over_registers(jnp.add, powers)


def over_the_quad(combine: Callable[[jax.Array, jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
    for distance in (1, 2):
        rows = combine(rows, ptx.elementwise(f"shfl.sync.bfly.b32 $0, $1, {distance}, {WARP - 1}, -1;", rows))
    return rows


def rescaled(sums: jax.Array, factor: jax.Array) -> jax.Array:
    """A row's top is whole and so seldom grows. A warp whose factors are all 1 skips the work."""
    code = f"""
    .reg .pred same; setp.eq.f32 same, $factor[0], 1.0; setp.eq.and.f32 same, $factor[1], 1.0, same;
    vote.sync.all.pred same, same, -1; @same bra.uni done;
    {"".join(f"mul.rn.f32 $sums[{i}], $sums[{i}], $factor[{i // 2 % 2}];" for i in range(sums.size // THREADS))}
    done:"""
    return ptx.run(code, {"sums": sums}, sums=ptx.as_fragment(sums), factor=factor)[0]


def rounded(powers: jax.Array, format: Format) -> jax.Array:
    """`round_probabilities`, in f32, of keys that were dealt out for blocks.

    These values are not negative and their scale never clips them, so they need no codes, which take four times the
    work. Adding a power of two whose last place is the format's step rounds one, and subtracting it again is exact.
    """

    def scales_of(p: jax.Array) -> list[jax.Array]:
        values = blocks.split(p, format.block)
        scale = scale_of_probabilities(to_bits(values).max(blocks.WITHIN_BLOCK, keepdims=True), format, PTX)
        return [blocks.join(jnp.broadcast_to(each, values.shape), p.shape) for each in (scale, 1 / scale)]

    tile, steps = _as_tile(powers, order.FOR_BLOCKS), format.codes.range
    scale, inverse = (
        ptx.take([each.moved(tile.layout).registers], np.argsort(_by_row(powers)).tolist())
        for each in simt.apply(tile.cta, scales_of, tile)
    )
    lift = 2.0 ** (FRACTION_BITS - steps.fraction_bits)
    code = f"""{{ .reg .f32 binade;
    and.b32 binade, $1, {INFINITY}; max.f32 binade, binade, {2.0**steps.least_exponent};
    fma.rn.f32 $0, binade, {lift}, $1; fma.rn.f32 $0, binade, {-lift}, $0; }}"""
    return ptx.elementwise(code, powers * inverse) * scale


def _maximum(a: jax.Array, b: jax.Array) -> jax.Array:
    return ptx.elementwise("max.f32 $0, $1, $2;", a, b)


def _over_registers(combine: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    fours = (ptx.take([x], range(first, first + 2 * _CHAINS)) for first in range(0, x.size // THREADS, 2 * _CHAINS))
    four = functools.reduce(combine, fours)
    return combine(ptx.take([four], (0, 2)), ptx.take([four], (1, 3)))


def _warpgroup() -> simt.Cta:
    return simt.Cta(THREADS, is_whole=False)


def _by_row(x: jax.Array) -> list[int]:
    return np.arange(x.size // THREADS).reshape(-1, 2, 2).transpose(1, 0, 2).ravel().tolist()


def _as_tile(x: jax.Array, run: int) -> Tile:
    columns = *[REGISTER] * bits(x.size // (WGMMA_M * QUAD * run)), 1, 0, *[REGISTER] * bits(run)
    return Tile(_warpgroup(), Layout((_ROWS, columns)), F32, ptx.take([ptx.as_fragment(x)], _by_row(x)))
