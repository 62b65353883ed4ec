"""What a CTA's threads can do with their registers, beyond Pallas's work on each. Terms are as in `ptx`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import F32
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.indices import divide
from jaxq.gpu.mosaic.ptx import I32, NAMES, THREADS, WARP, vector_of
from jaxq.gpu.mosaic.threads import MOST_GROUPS

Slots = tuple[jax.Array, Sequence[int]]  # Words of shared memory: a thread's first, and each register's beyond that.


class Runs(NamedTuple):
    """A thread's runs of neighbours in a global array, whose leading axes count as rows.

    Attributes:
        ref: The array.
        row: Of the first run.
        column: Of the first run.
        offsets: Each run's row and column, beyond those.
        length: Of a run, in elements.
        height: Runs from this row offset on are left out.
        width: And from this column offset on.
    """

    ref: Ref
    row: jax.Array
    column: jax.Array
    offsets: Sequence[tuple[int, int]]
    length: int
    height: jax.Array | None
    width: jax.Array | None

    @property
    def words(self) -> int:
        """Of a run. One that is shorter than a word has one to itself."""
        return pl.cdiv(self.length * self.ref.dtype.itemsize, I32.itemsize)


class Cta:
    """All of a CTA's `threads` or, unless `is_whole`, each group of so many. Under PDL, no load may be `.nc`."""

    def __init__(self, threads: int, *, is_whole: bool = True, uses_pdl: bool = False) -> None:
        self._load = "ld.global" if uses_pdl else "ld.global.nc"
        self.threads, self._groups = threads, 1 if is_whole else MOST_GROUPS
        thread = ptx.scalar("mov.u32 $result, %tid.x;")
        self._group: jax.Array = jnp.int32(0) if is_whole else divide(thread, threads)
        self.thread = thread - self._group * threads

    def count(self, fragment: jax.Array) -> int:
        return fragment.size // THREADS

    def take(self, sources: Sequence[jax.Array], indices: Sequence[int]) -> jax.Array:
        """A fragment of these registers, counted through some scalars and fragments."""
        if len(sources) == 1 and not sources[0].shape:
            return self._repeated(sources[0], len(indices))
        is_same = len(sources) == 1 and list(indices) == list(range(self.count(sources[0])))
        return sources[0] if is_same else self._gathered(sources, indices)

    def register(self, fragment: jax.Array, index: int) -> jax.Array:
        return ptx.scalar(f"mov.b32 $result, $x[{index}];", fragment.dtype, x=ptx.as_fragment(fragment))

    def divide(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """As XLA and Triton do."""
        return ptx.elementwise("div.full.f32 $0, $1, $2;", x, y)

    def logistic(self, x: jax.Array) -> jax.Array:
        """In four instructions. A result below the normal range is zero."""
        code = "mul.f32 $0, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 $0, $0; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
        return ptx.elementwise(code, x)

    def whole(self, x: jax.Array, *, upwards: bool) -> jax.Array:
        """`floor` or `ceil`, which Pallas lacks."""
        return ptx.elementwise(f"cvt.{'rpi' if upwards else 'rmi'}.f32.f32 $0, $1;", x)

    def narrow_pairs(self, low: jax.Array, high: jax.Array, dtype: np.dtype) -> jax.Array:
        """f32 values to the bits of two narrower floats. Only FP8 saturates."""
        code = f"cvt.rn.{NAMES[dtype]}x2.f32 $0, $2, $1;"
        if dtype.itemsize == 1:
            code = f"{{ .reg .b16 two; cvt.rn.satfinite.{NAMES[dtype]}x2.f32 two, $2, $1; cvt.u32.u16 $0, two; }}"
        return ptx.elementwise(code, low, high, dtype=I32)

    def widen_pairs(self, pairs: jax.Array, dtype: np.dtype) -> list[jax.Array]:
        """The inverse, for f16 and FP8."""
        if dtype.itemsize == 1:
            code = f"{{ .reg .b16 two; cvt.u16.u32 two, $1; cvt.rn.f16x2.{NAMES[dtype]}x2 $0, two; }}"
            pairs = ptx.elementwise(code, pairs)
        code = "{{ .reg .b16 low, high; mov.b32 {{low, high}}, $1; cvt.f32.f16 $0, {}; }}"
        return [ptx.elementwise(code.format(half), pairs, dtype=F32) for half in ("low", "high")]

    def shuffle_xor(self, fragment: jax.Array, distance: int) -> jax.Array:
        """That of the lane whose number differs in this bit."""
        return ptx.elementwise(f"shfl.sync.bfly.b32 $0, $1, {distance}, {WARP - 1}, -1;", fragment)

    def exchange(self, fragment: jax.Array, size: int, written: Slots, read: Slots) -> jax.Array:
        """Through `size` words of shared memory. The first barrier is for a loop's last turn."""
        sync = f"bar.sync $barrier, {self.threads};"
        code = f"""
        .shared .align 16 .b32 words[{self._groups * size}]; .reg .b32 base, at; mov.u32 base, words; {sync}
        mad.lo.s32 at, $to, 4, base;
        {"".join(f"st.shared.b32 [at + {4 * offset}], $x[{index}];" for index, offset in enumerate(written[1]))}
        {sync} mad.lo.s32 at, $source, 4, base;
        {"".join(f"ld.shared.b32 $y[{index}], [at + {4 * offset}];" for index, offset in enumerate(read[1]))}"""
        own, results = self._group * size, {"y": ptx.fragment_like(len(read[1]), fragment.dtype)}
        scalars = {"to": own + written[0], "source": own + read[0], "barrier": ptx.FIRST_BARRIER + self._group}
        return ptx.run(code, results, x=ptx.as_fragment(fragment), **scalars)[0]

    def load(self, runs: Runs) -> jax.Array:
        """Their words, and zeros for those that are left out."""
        count = len(runs.offsets) * runs.words
        code, arguments = _access(runs, self._load + ".{type} {words}, [at];")
        zeros = "".join(f"mov.b32 $words[{index}], 0;" for index in range(count))
        return ptx.run(zeros + code, {"words": ptx.fragment_like(count, I32)}, **arguments)[0]

    def prefetch(self, runs: Runs) -> None:
        """Into the L2."""
        code, arguments = _access(runs, "prefetch.global.L2 [at];")
        ptx.run(code, {}, **arguments)

    def store(self, runs: Runs, words: jax.Array, *, evicts_first: bool = False) -> None:
        code, arguments = _access(runs, f"st.global{'.cs' * evicts_first}.{{type}} [at], {{words}};")
        ptx.run(code, {}, words=ptx.as_fragment(words), **arguments)

    def when(self, condition: jax.Array, body: Callable[[], None]) -> None:
        """The condition must be the same in all threads."""
        pl.when(condition)(body)

    def _repeated(self, scalar: jax.Array, count: int) -> jax.Array:
        return ptx.as_fragment(jnp.broadcast_to(scalar, count * THREADS))

    def _gathered(self, sources: Sequence[jax.Array], indices: Sequence[int]) -> jax.Array:
        return ptx.take([ptx.as_fragment(each) if each.shape else each for each in sources], indices)


def _access(runs: Runs, instruction: str) -> tuple[str, dict[str, jax.Array | Ref]]:
    size = runs.ref.dtype.itemsize
    pitch, kind = size * runs.ref.shape[-1], f"v{runs.words}.b32" if runs.words > 1 else f"b{8 * size * runs.length}"
    limits = {name: limit for name in ("height", "width") if (limit := getattr(runs, name)) is not None}
    code = f""".reg .b64 base, at; .reg .pred p; cvta.to.global.u64 base, $ref; cvt.s64.s32 at, $row;
    mad.lo.s64 base, at, {pitch}, base; mad.wide.s32 base, $column, {size}, base;"""
    for number, (down, across) in enumerate(runs.offsets):
        words = vector_of(f"$words[{number * runs.words + index}]" for index in range(runs.words))
        tests = [f"setp.gt.and.s32 p, ${name}, {down if name == 'height' else across}, p;" for name in limits]
        code += f"\nadd.s64 at, base, {down * pitch + across * size}; setp.eq.s32 p, 0, 0; {' '.join(tests)} @p "
        code += instruction.format(type=kind, words=words)
    return code, {"ref": runs.ref, "row": runs.row, "column": runs.column, **limits}
