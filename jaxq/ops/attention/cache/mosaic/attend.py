"""Attention of a few queries over a cache, where reading that is all the work.

The cache is the A operand of both products, which therefore come out transposed: a CTA has 8 queries of one KV head as
their columns, and each of its warps has other tokens. Warps wait for nothing but their own loads, and there are enough
of them to hide most of that. A long cache is split between CTAs, and a second kernel combines their
partial softmaxes.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jax.experimental import pallas as pl

from jaxq.formats.bits import BIAS, FRACTION_BITS, from_bits
from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import simt
from jaxq.gpu.mosaic.indices import divide, split
from jaxq.gpu.mosaic.ptx import THREADS, WARP
from jaxq.gpu.mosaic.simt import REGISTER, Cta, Layout, Tile, Window, words
from jaxq.gpu.mosaic.simt.layout import thread_offset
from jaxq.gpu.mosaic.simt.warp import warp_of
from jaxq.ops.attention.cache.mosaic import softmax
from jaxq.ops.attention.cache.mosaic.operands import G, Operands, T, scalar_at
from jaxq.ops.attention.cache.mosaic.softmax import HEADROOM, LOG2_E, NO_TOP, Partial
from jaxq.ops.attention.cache.reference import Parts
from jaxq.runtime.device import Device

_COLUMNS = 8  # Of `mma`'s result.
_QUERIES = (*T, REGISTER)  # Where they lie in it.
_WARPS = THREADS // WARP
_MOST_SPLITS, _MOST_WAVES, _TOKENS_IN_A_WAVE = 64, 4, 2048


@dataclasses.dataclass(frozen=True)
class _Work:
    """A stream is one KV head of one sequence. Its queries are those of each token's `group` of heads."""

    format: Format | None
    batch: int
    tokens: int
    heads: int
    group: int
    width: int
    capacity: int
    window: int | None
    scale: float
    sm_count: int

    @property
    def queries(self) -> int:
        return self.tokens * self.group

    @property
    def tiles(self) -> int:
        return pl.cdiv(self.queries, _COLUMNS)

    @property
    def height(self) -> int:
        """The tokens that a warp has in a step."""
        return 32 if self.width == 64 else 16

    @property
    def span(self) -> int:
        """And those of its CTA."""
        return _WARPS * self.height

    @property
    def splits(self) -> int:
        """As many as fill whole waves of CTAs. Long caches get several, which evens out sequences of unequal length."""
        reach = self.capacity if self.window is None else min(self.capacity, self.window + self.tokens)
        unsplit = self.batch * self.heads * self.tiles
        wave = self.sm_count * (2 if self.width == 256 else 4)  # Registers allow no more.
        waves = min(pl.cdiv(unsplit * reach, wave * _TOKENS_IN_A_WAVE), _MOST_WAVES)
        return max(1, min(waves * wave // unsplit, pl.cdiv(reach, self.span), _MOST_SPLITS))


def attend(
    q: jax.Array,
    keys: Parts,
    values: Parts,
    lengths: jax.Array,
    counts: jax.Array | None,
    sinks: jax.Array | None,
    *,
    format: Format | None,
    scale: float,
    window: int | None,
    device: Device,
) -> jax.Array:
    (batch, heads, capacity, _), width = keys[0].shape, q.shape[3]
    sizes = batch, q.shape[1], heads, q.shape[2] // heads, width, capacity
    work = _Work(format, *sizes, window, scale, device.sm_count)
    parts = batch * heads * work.splits
    partials = simt.launch(
        lambda cta, program, refs, outs: _Split(work, cta, program, *refs).run(outs),
        (q, keys, values, lengths, counts),
        [jax.ShapeDtypeStruct((parts * work.queries, columns), F32) for columns in (1, 1, width)],
        name="attend_cache",
        programs=parts * work.tiles,
        device=device,
        uses_pdl=True,
    )
    (out,) = simt.launch(
        functools.partial(_combine, work),
        ([each.reshape(parts, -1) for each in partials], sinks),
        [jax.ShapeDtypeStruct(q.shape, q.dtype)],
        name="combine_splits",
        programs=q.size // width,
        device=device,
        uses_pdl=True,
    )
    return out


class _Split:
    """A CTA's work. The splits of a stream take turns at its spans, so a short sequence is shared out evenly too."""

    def __init__(
        self,
        work: _Work,
        cta: Cta,
        program: jax.Array,
        q_gmem: Ref,
        keys_gmem: Sequence[Ref],
        values_gmem: Sequence[Ref],
        lengths_gmem: Ref,
        counts_gmem: Ref | None,
    ) -> None:
        self._work, self._cta, self._keys_gmem, self._values_gmem = work, cta, keys_gmem, values_gmem
        self._warp, self._operands = warp_of(cta), Operands(cta, work.format, work.width, work.height)
        self._part, tile = split(program, work.tiles)
        (self._stream, self._split), self._first_query = split(self._part, work.splits), tile * _COLUMNS
        sequence, head = split(self._stream, work.heads)
        self._length = scalar_at(cta, lengths_gmem, sequence)
        self._count = work.tokens if counts_gmem is None else scalar_at(cta, counts_gmem, sequence)
        self._q, self._factors = self._load_queries(q_gmem, sequence, head)
        self._positions = self._find_positions()
        warps, columns = self._operands.warps, self._operands.value_layout.axes[1]
        self._layouts = Partial(*map(Layout, ((warps, _QUERIES), (warps, G, _QUERIES), (warps, columns, _QUERIES))))

    def run(self, outs: Sequence[Ref]) -> None:
        work, stride = self._work, self._work.splits * self._work.span
        start, end = self._split * work.span, jnp.minimum(self._length, work.capacity)
        if work.window is not None:
            start += jnp.maximum(self._length - self._count - work.window, 0)

        def step(number: jax.Array, registers: Partial) -> Partial:
            return self._registers(self._step(self._tiles(registers), start + number * stride, end))

        total = jnp.where(self._length > work.capacity, np.float32(np.nan), np.float32(0))
        first = Partial(*map(self._filled, (jnp.float32(NO_TOP), total, jnp.float32(0)), self._layouts))
        steps = divide(jnp.maximum(end - start + stride - 1, 0), stride)
        self._store(self._tiles(lax.fori_loop(np.int32(0), steps, step, first)), outs)

    @jax.named_scope("queries")
    def _load_queries(self, q_gmem: Ref, sequence: jax.Array, head: jax.Array) -> tuple[jax.Array, Tile]:
        """As `mma`'s B operand, and what turns each one's products into scores."""
        work, cta, operands = self._work, self._cta, self._operands
        own = thread_offset(G, cta.thread)
        token, member = split(self._first_query + own, work.group)
        row = ((sequence * work.tokens + token) * work.heads + head) * work.group + member
        window = Window(q_gmem, row - own, height=work.queries - self._first_query)
        q = simt.load(cta, window, Layout((G, operands.key_layout.axes[1])))
        q, factors = simt.apply(cta, functools.partial(_narrowed, operands.dtype, work.scale * operands.unit), q)
        pairs = words.packed(cta, operands.in_the_keys_order(q.registers), operands.dtype, 2)
        return pairs, factors.moved(Layout((_QUERIES,)))

    def _find_positions(self) -> Tile:
        """Each query's place in its sequence, or -1 for padding."""
        own = simt.own_indices(self._cta, _QUERIES)
        tokens = [divide(self._first_query + each, self._work.group) for each in own]
        places = [jnp.where(each < self._count, self._length - self._count + each, np.int32(-1)) for each in tokens]
        return Tile.of_scalars(self._cta, Layout((_QUERIES,)), places)

    def _step(self, before: Partial, start: jax.Array, end: jax.Array) -> Partial:
        work, cta, operands = self._work, self._cta, self._operands
        with jax.named_scope("load"):
            place = self._stream * work.capacity + start, end - start
            keys = operands.load(self._keys_gmem, operands.key_layout, *place)
            values = operands.load(self._values_gmem, operands.value_layout, *place)
        with jax.named_scope("scores"):
            layout = Layout((operands.key_layout.axes[0], _QUERIES))
            zeros = self._filled(jnp.float32(0), layout)
            products = Tile(cta, layout, F32, self._warp.mma(operands.keys(keys), self._q, zeros, operands.dtype))
        with jax.named_scope("softmax"):
            tokens = Tile.iota(cta, Layout(layout.axes[:1])), Tile.of_scalar(cta, start), self._positions
            scales = self._factors, keys.scales, values.scales
            after, weights = simt.apply(cta, self._weigh, before, products, *tokens, *scales)
        with jax.named_scope("values"):
            pairs = self._warp.transpose(words.packed(cta, weights.moved(layout).registers, operands.dtype, 2))
            sums = self._warp.mma(operands.values(values), pairs, self._registers(after).sums, operands.dtype)
        return after._replace(sums=dataclasses.replace(before.sums, registers=sums))

    def _weigh(
        self,
        before: Partial,
        products: jax.Array,
        tokens: jax.Array,
        start: jax.Array,
        positions: jax.Array,
        factors: jax.Array,
        key_scales: jax.Array | None,
        value_scales: jax.Array | None,
    ) -> tuple[Partial, jax.Array]:
        work, distances = self._work, (positions - start)[None] - tokens[:, None]
        is_seen = distances >= 0 if work.window is None else (distances >= 0) & (distances <= work.window)
        scores = (products if key_scales is None else products * key_scales) * factors[None]
        scores = jnp.where(is_seen, scores, -np.inf).reshape(_WARPS, work.height, _COLUMNS)
        value_scales = None if value_scales is None else value_scales.reshape(_WARPS, work.height, 1)
        after, weights = softmax.advance(before, scores, value_scales)
        return after, weights.reshape(products.shape).astype(self._operands.dtype)

    @jax.named_scope("store")
    def _store(self, parts: Partial, outs: Sequence[Ref]) -> None:
        """The warps' sums meet in shared memory, in an order that puts a warp's lanes in different banks."""
        work, cta, columns = self._work, self._cta, self._layouts.sums.axes[1]
        run = 2 ** columns[::-1].index(G[-1])
        top, total, sums = simt.apply(cta, softmax.aligned, parts)
        sums = simt.apply(cta, lambda x: x.reshape(_WARPS, -1, 8, run, _COLUMNS).swapaxes(2, 3), sums)
        sums = sums.moved(Layout.strided(sums.layout.shape, cta.threads))

        def as_matrices(top: jax.Array, total: jax.Array, sums: jax.Array) -> list[jax.Array]:
            sums = sums.sum(0).swapaxes(1, 2) * self._operands.unit
            return [each.reshape(-1, _COLUMNS).T for each in (top, total, sums)]

        row, height = self._part * work.queries + self._first_query, work.queries - self._first_query
        for ref, tile in zip(outs, simt.apply(cta, as_matrices, top, total, sums), strict=True):
            simt.store(Window(ref, row, height=height), tile)

    def _filled(self, value: jax.Array, layout: Layout) -> jax.Array:
        return self._cta.take([value], [0] * layout.register_numbers.size)

    def _tiles(self, registers: Partial) -> Partial:
        return Partial(*(Tile(self._cta, own, F32, each) for own, each in zip(self._layouts, registers, strict=True)))

    def _registers(self, tiles: Partial) -> Partial:
        return Partial(*(each.moved(own).registers for own, each in zip(self._layouts, tiles, strict=True)))


def _narrowed(dtype: np.dtype, scale: float, q: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A power of two brings each query into f16's range."""
    q = q.astype(F32)
    shift = jnp.maximum(softmax.exponent(abs(q).max(1)) - HEADROOM, -BIAS // 2)
    up, down = (from_bits((BIAS + each) << FRACTION_BITS) for each in (-shift, shift))
    return (q * up[:, None]).astype(dtype), down * np.float32(scale * LOG2_E)


def _combine(work: _Work, cta: Cta, program: jax.Array, refs: PyTree, outs: Sequence[Ref]) -> None:
    """A CTA has one query."""
    (partials_gmem, sinks_gmem), (row, head) = refs, split(program, work.heads * work.group)
    (sequence, token), (kv_head, member) = split(row, work.tokens), split(head, work.group)
    first, query = (sequence * work.heads + kv_head) * work.splits, token * work.group + member
    splits, columns = Layout.strided((pl.next_power_of_2(work.splits), work.width), THREADS, 4).axes
    top, total, sums = (
        simt.load(cta, Window(ref, first, query * 2 ** len(own), work.splits), Layout((splits, own)))
        for ref, own in zip(partials_gmem, ((), (), columns), strict=True)
    )
    sink = None
    if sinks_gmem is not None:
        sink = simt.load(cta, Window(sinks_gmem, row if sinks_gmem.ndim > 1 else 0, head), Layout(((), ())))

    def combine(number: jax.Array, top: jax.Array, total: jax.Array, sums: jax.Array, sink: jax.Array) -> jax.Array:
        top = jnp.where(number[:, None] < work.splits, top, NO_TOP)
        return softmax.finish(Partial(top, total[..., None], sums[..., None]), sink).T.astype(outs[0].dtype)

    simt.store(
        Window(outs[0], program), simt.apply(cta, combine, Tile.iota(cta, Layout((splits,))), top, total, sums, sink)
    )
