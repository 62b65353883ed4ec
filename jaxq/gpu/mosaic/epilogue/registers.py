"""Stores results straight from each thread's registers, each under its own predicate."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref

from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.epilogue.base import AXES, JoiningEpilogue
from jaxq.gpu.mosaic.epilogue.joins import Join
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

    @property
    def run(self) -> int:
        """The neighbours that are cast, and stored, at once."""
        return min(2, len(self.columns))

    def rows_left(self, work: WorkTile, height: int) -> jax.Array:
        """From `row` on, in a tile of this height."""
        return jnp.minimum(work.end - work.row, height) - self.row


@dataclasses.dataclass(kw_only=True)
class RegisterEpilogue(JoiningEpilogue):
    """Into [rows, members, columns], in f32 or 16 bits. A factor is [matrices or 1, length or 1].

    Attributes:
        fragment: This thread's.
        row_scales: For each of its rows, if the kernel has computed that factor itself.
    """

    fragment: Fragment
    row_scales: Sequence[jax.Array] = ()

    def prefetch(self, work: WorkTile) -> None:
        is_narrow = len(self.fragment.columns) <= _PREFETCHED_COLUMNS
        self._prefetched = {name: self._load(name, work) for name in self.factors if AXES[name] and is_narrow}

    def store(self, sums: jax.Array, work: WorkTile) -> None:
        fragment = self.fragment
        positions = list(itertools.product(range(len(fragment.rows)), range(len(fragment.columns))))

        def spread(name: str) -> jax.Array:
            values = self.row_scales
            if name in self.factors:
                loaded = self._prefetched.get(name) or self._load(name, work)
                values = [ptx.as_f32(bits, self.factors[name].dtype) for bits in loaded]
            return ptx.take(values, [position[AXES[name]] for position in positions], fragment.run)

        results = self._results(ptx.take([sums], range(len(positions)), fragment.run), spread)
        self._write_joined(ptx.as_words(results, fragment.run), work)

    def _has(self, name: str) -> bool:
        return super()._has(name) or (name == "row_scale" and bool(self.row_scales))

    def _load(self, name: str, work: WorkTile) -> list[jax.Array]:
        """Its bits for each of the fragment's rows, or columns. Past an edge, any will do."""
        gmem, fragment = self.factors[name], self.fragment
        first = work.column + fragment.column if AXES[name] else work.row + fragment.row
        offsets, (matrices, length) = fragment.columns if AXES[name] else fragment.rows, gmem.shape
        start = work.matrix * length if matrices > 1 else jnp.int32(0)
        if length == 1:
            return [ptx.load_bits(gmem, start)] * len(offsets)
        return [ptx.load_bits(gmem, start + jnp.minimum(first + offset, length - 1)) for offset in offsets]

    def _join(self, join: Join, other_gmem: Ref, results: jax.Array, work: WorkTile) -> jax.Array:
        """All loads come first, so that they wait for memory together."""
        fragment, name = self.fragment, ptx.NAMES[self.out_gmem.dtype]
        places = self._places(fragment.columns[:: fragment.run])
        lines = [f".reg .b32 loaded<{len(places)}>; bar.warp.sync -1;"]  # A neighbour may have stored the gate.
        for number, place in enumerate(places):
            load = f"ld.global.u{16 * fragment.run} loaded{number}, [address];"
            lines.append(f"mov.b32 loaded{number}, 0; {place} @inside {load}")
        lines += [join.on_pairs(f"$words[{number}]", f"loaded{number}", name) for number in range(len(places))]
        return self._run(lines, {"words": results}, other_gmem, work, work.column + fragment.column, words=results)[0]

    def _write(self, results: jax.Array, work: WorkTile) -> None:
        fragment, run, size = self.fragment, self.fragment.run, self.out_gmem.dtype.itemsize
        left, odd = work.column + fragment.column, (fragment.column >> 1) & 1
        # Neighbouring threads swap 16-bit pairs, so that a quad stores a whole 32-byte sector.
        swaps = size == 2 and len(fragment.columns) > run
        starts, count = fragment.columns[:: 2 * run if swaps else run], 2 if swaps or size * run == 8 else 1
        kind, source = ("v2.b32", "{word0, word1}") if count == 2 else (f"b{8 * size * run}", "word0")
        lines = [".reg .b32 word<2>, other; .reg .pred odd; setp.ne.s32 odd, $odd, 0;"]
        for number, place in enumerate(self._places(starts)):
            lines += [f"mov.b32 word{index}, $words[{number * count + index}];" for index in range(count)]
            if swaps:
                lines += [
                    "selp.b32 other, word0, word1, odd; shfl.sync.bfly.b32 other, other, 1, 31, -1;",
                    "selp.b32 word0, other, word0, odd; selp.b32 word1, word1, other, odd;",
                ]
            lines.append(f"{place} @inside st.global.{kind} [address], {source};")
        self._run(lines, {}, self.out_gmem, work, left + 6 * odd if swaps else left, words=results, odd=odd)

    def _places(self, columns: Sequence[int]) -> list[str]:
        """Code for the `address` of these columns in each of the fragment's rows, and whether that is `inside`."""
        (_, members, n), size = self.out_gmem.shape, self.out_gmem.dtype.itemsize
        return [
            f"setp.gt.s32 inside, $rows, {row}; "
            + (f"setp.gt.and.s32 inside, $columns, {column}, inside; " if column else "")
            + f"add.s64 address, corner, {(row * members * n + column) * size};"
            for row, column in itertools.product(self.fragment.rows, columns)
        ]

    def _run(
        self,
        lines: Sequence[str],
        results: dict[str, jax.Array],
        gmem: Ref,
        work: WorkTile,
        left: jax.Array,
        **arguments: jax.Array,
    ) -> list[jax.Array]:
        """Code that uses `_places`, in an array like the result, from column `left` on."""
        (_, members, n), size = gmem.shape, gmem.dtype.itemsize
        corner = f""".reg .b64 corner, address; .reg .pred inside; cvta.to.global.u64 corner, $array;
        mad.wide.s32 corner, $top, {members * n * size}, corner; mad.wide.s32 corner, $left, {size}, corner;"""
        return ptx.run(
            "\n".join([corner, *lines]),
            results,
            array=gmem,
            top=work.row + self.fragment.row,
            left=work.member * n + left,
            rows=jnp.where(left < n, self.fragment.rows_left(work, self.tile.m), 0),
            columns=n - left,
            **arguments,
        )
