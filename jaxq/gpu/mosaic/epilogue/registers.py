"""Stores results straight from each thread's registers, each under its own predicate."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.epilogue.base import AXES, Epilogue
from jaxq.gpu.mosaic.scheduler import WorkTile

COLUMN_MULTIPLE = 4  # Of the result. So many columns may be stored at once.
_PREFETCHED_COLUMNS = 2  # The mainloop has no registers to spare for the factors of more.


class Fragment(NamedTuple):
    """The results that a thread holds, row by row: each of `columns` in each of `rows`.

    Attributes:
        row: Its first, within the tile.
        column: Likewise.
        rows: Offsets from that.
        columns: Likewise: a single one, or pairs of neighbours. Several pairs lie as in an accumulator.
    """

    row: jax.Array
    column: jax.Array
    rows: Sequence[int]
    columns: Sequence[int]

    def rows_left(self, work: WorkTile, height: int) -> jax.Array:
        """From `row` on, in a tile of this height."""
        return jnp.minimum(work.end - work.row, height) - self.row


@dataclasses.dataclass(kw_only=True)
class RegisterEpilogue(Epilogue):
    """Into [rows, members, columns], in f32 or 16 bits. A factor is [matrices or 1, length or 1]."""

    fragment: Fragment

    def prefetch(self, work: WorkTile) -> None:
        is_narrow = len(self.fragment.columns) <= _PREFETCHED_COLUMNS
        self._prefetched = {name: self._load(name, work) for name in self.factors if AXES[name] and is_narrow}

    def store(self, sums: jax.Array, work: WorkTile) -> None:
        fragment = self.fragment
        positions = list(itertools.product(range(len(fragment.rows)), range(len(fragment.columns))))
        run = min(2, len(fragment.columns))  # One instruction casts a pair.

        def spread(name: str) -> jax.Array:
            loaded = self._prefetched.get(name) or self._load(name, work)
            values = [ptx.as_f32(bits, self.factors[name].dtype) for bits in loaded]
            return ptx.take(values, [position[AXES[name]] for position in positions], run)

        words = ptx.as_words(self._results(ptx.take([sums], range(len(positions)), run), spread), run)
        self._store_words(words, work, run)

    def _load(self, name: str, work: WorkTile) -> list[jax.Array]:
        """Its bits for each of the fragment's rows, or columns. Past an edge, any will do."""
        gmem, fragment = self.factors[name], self.fragment
        first = work.column + fragment.column if AXES[name] else work.row + fragment.row
        offsets, (matrices, length) = fragment.columns if AXES[name] else fragment.rows, gmem.shape
        start = work.matrix * length if matrices > 1 else jnp.int32(0)
        if length == 1:
            return [ptx.load_bits(gmem, start)] * len(offsets)
        return [ptx.load_bits(gmem, start + jnp.minimum(first + offset, length - 1)) for offset in offsets]

    def _store_words(self, words: jax.Array, work: WorkTile, run: int) -> None:
        fragment, (_, members, n), size = self.fragment, self.out_gmem.shape, self.out_gmem.dtype.itemsize
        pitch, left, odd = members * n * size, work.column + fragment.column, (fragment.column >> 1) & 1
        # Neighbouring threads swap 16-bit pairs, so that a quad stores a whole 32-byte sector.
        swaps = size == 2 and len(fragment.columns) > run
        left = left + 6 * odd if swaps else left
        starts, count = fragment.columns[:: 2 * run if swaps else run], 2 if swaps or size * run == 8 else 1
        lines = [
            ".reg .b64 corner, address; .reg .b32 word<2>, other; .reg .pred inside, odd; setp.ne.s32 odd, $odd, 0;",
            f"cvta.to.global.u64 corner, $out; mad.wide.s32 corner, $top, {pitch}, corner;",
            f"mad.wide.s32 corner, $left, {size}, corner;",
        ]
        for number, (row, column) in enumerate(itertools.product(fragment.rows, starts)):
            lines += [f"mov.b32 word{index}, $words[{number * count + index}];" for index in range(count)]
            if swaps:
                lines += [
                    "selp.b32 other, word0, word1, odd; shfl.sync.bfly.b32 other, other, 1, 31, -1;",
                    "selp.b32 word0, other, word0, odd; selp.b32 word1, word1, other, odd;",
                ]
            kind, source = ("v2.b32", "{word0, word1}") if count == 2 else (f"b{8 * size * run}", "word0")
            lines += [
                f"setp.gt.s32 inside, $rows, {row};",
                f"setp.gt.and.s32 inside, $columns, {column}, inside;" if column else "",
                f"add.s64 address, corner, {row * pitch + column * size};",
                f"@inside st.global.{kind} [address], {source};",
            ]
        ptx.run(
            "\n".join(lines),
            {},
            words=words,
            out=self.out_gmem,
            top=work.row + fragment.row,
            left=work.member * n + left,
            rows=jnp.where(left < n, fragment.rows_left(work, self.tile.m), 0),
            columns=n - left,
            odd=odd,
        )
