"""The forward pass on the FP8 tensor cores.

They keep 14 bits of a sum, so each tile's is promoted to f32, with its scales. The softmax's instructions bound the
kernel, so it spares each score two: most tiles of keys have one scale, and a row of ones below v adds up the powers.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import E4M3, F32
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.fragments import QUAD, accumulator_index
from jaxq.gpu.mosaic.pipeline import Load, Staged
from jaxq.gpu.mosaic.ptx import THREADS
from jaxq.gpu.mosaic.scheduler import WorkTile
from jaxq.ops.attention.mosaic import order, softmax, wgmma
from jaxq.ops.attention.mosaic.casts import SHARED_SCALE, V_SCALE, Fp8
from jaxq.ops.attention.mosaic.forward import Running
from jaxq.ops.attention.mosaic.problem import Problem
from jaxq.ops.attention.mosaic.softmax import exp2, fma, spread
from jaxq.ops.attention.mosaic.sweep import Band, rows_of, staged, sweep
from jaxq.ops.attention.mosaic.wgmma import Matrix, Product
from jaxq.ops.attention.rounding import TILE

_HEADROOM = 8  # A tile's largest power is at most 2**8, near the top of E4M3.
_BELOW = 8  # Rows under the transposed v, since a product widens by no fewer. The first is ones, and the rest zeros.
_FOUR_ONES = 0x38383838


def attend(problem: Problem, codes: Fp8, sinks: jax.Array | None) -> jax.Array:
    width = problem.width
    add_tiles = _overlapped if width <= 128 else _in_turn  # Wider sums leave no registers for two accumulators.

    def loads(inputs: PyTree, work: WorkTile, k: jax.Array, stage: list[Ref]) -> list[Load]:
        gmem, head = inputs[0], problem.kv_head(work.member)
        values = Load(gmem.v.at[head, pl.ds(k * width, width)], stage[1].at[0, :width])
        return [*rows_of(gmem.k, head, k * TILE, stage[0]), values, Load(gmem.scales.at[head, k], stage[2])]

    def mainloop(band: Band, inputs: PyTree) -> Running:
        pl.when(band.turn.number == 0)(lambda: _write_ones(band, width))
        q_factor = softmax.load_rows(inputs[0].q_scales, band.head, band.row) * problem.bits_per_unit
        return add_tiles(_Steps(band, width, q_factor))

    def epilogue(band: Band, inputs: PyTree, out_gmem: Ref, running: Running) -> None:
        sums = ptx.take(running.sums, range(width // 2))
        softmax.store(band.window(out_gmem, width), sums * spread(running.weight(band, inputs[1])[0], sums))

    return sweep(
        name="attention_fp8",
        scheduler=problem.over_queries(2, TILE),
        kept=[codes.q],
        inputs=(codes._replace(q=None), sinks),  # type: ignore[arg-type]
        out=problem.like_q,
        operands=[staged(TILE, width, E4M3), staged(width + _BELOW, TILE, E4M3), Staged(codes.scales.shape[2:], F32)],
        loads=loads,
        mainloop=mainloop,
        epilogue=epilogue,
    )


class _Scores(NamedTuple):
    """Of a tile. Times `factor` they are in bits, and their powers will be counted in units of `2 ** top`."""

    values: jax.Array
    factor: jax.Array
    top: jax.Array

    def powers(self) -> jax.Array:
        return wgmma.as_operand(softmax.powers_of(*self), E4M3)


class _Steps(NamedTuple):
    """What a warpgroup does with tile number k. Of v, one product takes a part of up to 128 columns."""

    band: Band
    width: int
    q_factor: jax.Array

    @property
    def columns(self) -> int:
        return min(self.width, 128)

    def empty(self) -> Running:
        return Running.empty([self.columns] * (self.width // self.columns))

    def start_scores(self, k: jax.Array) -> list[jax.Array]:
        return wgmma.start(E4M3, Product(self.band.kept[0], self.band.wait(k)[0], TILE, self.width))

    def finish_scores(self, k: jax.Array, started: list[jax.Array], pending: int = 0) -> _Scores:
        shared = self.scale(k, SHARED_SCALE)
        scores = _times_key_scales(wgmma.finish(started, pending)[0], self._scales(k), unless=shared)
        factor = self.q_factor * jnp.where(shared == 0, jnp.float32(1), shared)
        factor = jnp.maximum(factor, jnp.finfo(F32).tiny)  # A masked score times zero would be NaN.
        scores = softmax.masked(scores, self.band.mask, self.band.row, k * TILE, order.FOR_FP8)
        return _Scores(scores, factor, softmax.top_of(softmax.largest_by_bits(scores), factor, _HEADROOM))

    def start_part(self, k: jax.Array, powers: jax.Array, index: int = 0) -> list[jax.Array]:
        values, first = Matrix.among(self.band.pipeline.smem[1], self.band.stage(k)), index * self.columns
        columns = self.columns + _BELOW * (first + self.columns == self.width)
        return wgmma.start(E4M3, Product(powers, values._replace(address=values.address + first * TILE), columns, TILE))

    def scale(self, k: jax.Array, index: int) -> jax.Array:
        return ptx.scalar(f"ld.shared.f32 $result, [$address + {index * F32.itemsize}];", F32, address=self._scales(k))

    def _scales(self, k: jax.Array) -> jax.Array:
        smem = self.band.pipeline.smem[2]
        return ptx.shared_address(smem) + self.band.stage(k) * (smem.shape[1] * F32.itemsize)


def _in_turn(steps: _Steps) -> Running:
    """While a warpgroup works on the softmax, only the others multiply."""

    def add_tile(k: jax.Array, running: Running) -> Running:
        scores = steps.finish_scores(k, steps.start_scores(k))
        running, powers = running.raised_to(scores.top), scores.powers()
        for index in range(len(running.sums)):
            v_scale = steps.scale(k, V_SCALE)
            (part,) = wgmma.finish(steps.start_part(k, powers, index))
            running = _promoted(running, part, scores.top, v_scale, index)
        steps.band.release(k)
        return running

    return lax.fori_loop(*steps.band.turn.k_range, add_tile, steps.empty())


def _overlapped(steps: _Steps) -> Running:
    """A warpgroup works on a tile's softmax while the last tile's powers are multiplied by v."""
    first, stop = map(jnp.asarray, steps.band.turn.k_range)

    def finish_part(k: jax.Array, started: list[jax.Array], running: Running, top: jax.Array) -> Running:
        v_scale = steps.scale(k, V_SCALE)
        running = running.raised_to(top)  # Its branch also keeps ptxas from waiting before the softmax.
        (part,) = wgmma.finish(started)
        steps.band.release(k)
        return _promoted(running, part, top, v_scale)

    def add_tile(k: jax.Array, carry: tuple[Running, jax.Array, jax.Array]) -> tuple[Running, jax.Array, jax.Array]:
        running, last, top = carry
        started, part = steps.start_scores(k), steps.start_part(k - 1, last)
        scores = steps.finish_scores(k, started, pending=1)
        powers = softmax.powers_of(*scores)
        return finish_part(k - 1, part, running, top), wgmma.as_operand(powers, E4M3), scores.top

    def add_tiles() -> Running:
        scores = steps.finish_scores(first, steps.start_scores(first))
        running, last, top = lax.fori_loop(first + 1, stop, add_tile, (steps.empty(), scores.powers(), scores.top))
        return finish_part(stop - 1, steps.start_part(stop - 1, last), running, top)

    return lax.cond(first < stop, add_tiles, steps.empty)


def _promoted(running: Running, part: jax.Array, top: jax.Array, v_scale: jax.Array, index: int = 0) -> Running:
    unit, sums, total = exp2(top - running.top), list(running.sums), running.total
    count = sums[index].size // THREADS
    if part.size > sums[index].size:
        total = fma(ptx.take([part], (count, count + 2)), unit, total)
    sums[index] = fma(ptx.take([part], range(count)), spread(unit * v_scale, sums[index]), sums[index])
    return Running(running.top, total, sums)


def _write_ones(band: Band, width: int) -> None:
    """In every stage, where TMA never writes. Each warpgroup does, so that it need not wait for another."""
    smem, thread = band.pipeline.smem[1], ptx.thread_index()
    address = Matrix.among(smem, jnp.int32(0)).address + width * TILE + thread * _BELOW
    offsets = (stage * (width + _BELOW) * TILE for stage in range(smem.shape[0]))
    stores = "".join(f"st.shared.v2.b32 [$address + {offset}], {{$word, $word}};" for offset in offsets)
    word = jnp.where(thread < TILE // _BELOW, jnp.int32(_FOUR_ONES), jnp.int32(0))
    ptx.run(f"{stores} fence.proxy.async.shared::cta;", {}, address=address, word=word)
    wgmma.sync(band.warpgroup)


def _times_key_scales(scores: jax.Array, address: jax.Array, *, unless: jax.Array) -> jax.Array:
    lines = [
        ".reg .pred skips; .reg .b32 own; .reg .f32 scale<4>; setp.neu.f32 skips, $unless, 0.0; @skips bra.uni done;",
        f"mov.u32 own, %laneid; and.b32 own, own, {QUAD - 1}; mad.lo.u32 own, own, 16, $address;",
    ]
    for first in range(0, TILE, 16):
        lines.append(f"ld.shared.v4.f32 {{scale0, scale1, scale2, scale3}}, [own + {first * F32.itemsize}];")
        for key, column in enumerate((0, 1, 8, 9)):
            registers = (f"$scores[{accumulator_index(half, first + column)}]" for half in (0, 1))
            lines += [f"mul.rn.f32 {each}, {each}, scale{key};" for each in registers]
    return ptx.run("\n".join([*lines, "done:"]), {"scores": scores}, scores=scores, address=address, unless=unless)[0]
