"""FP8 by FP8 on Hopper's tensor cores, scaled per tensor or per row."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.dtypes import F32
from jaxq.formats.qarray import Operand, QArray
from jaxq.gpu.mosaic import pipeline
from jaxq.gpu.mosaic import ptx as assembly
from jaxq.gpu.mosaic.epilogue import ROW_MULTIPLE, Writer
from jaxq.gpu.mosaic.pipeline import Copy, Ring
from jaxq.gpu.mosaic.scheduler import Place, Schedule
from jaxq.gpu.mosaic.tiling import CHUNK, SLAB, Tiling
from jaxq.ops.matmul.mosaic import promotion as fp8_sums
from jaxq.ops.matmul.mosaic.fp8_tiles import choose_tiling
from jaxq.ops.matmul.product import Side
from jaxq.ops.matmul.reference import scales_after_sum
from jaxq.runtime.device import Device
from jaxq.runtime.groups import Groups
from jaxq.runtime.shapes import pad_to, round_up

_TMA_MULTIPLES = (ROW_MULTIPLE, 16, CHUNK)  # Of M, N and K.
_STAGE_ROWS = 8  # A stage is filled in groups of this many rows. The copy engine clips only a lone group.
_SWIZZLED = plgpu.TilingTransform((8, CHUNK)), plgpu.SwizzleTransform(CHUNK)  # As `wgmma` reads FP8.

Multiply = Callable[[Any, Any, Any, int, slice], None]


def fits(x: Operand, w: Operand, groups: Groups | None) -> bool:
    return scales_after_sum(x) and scales_after_sum(w) and w.ndim == 2 and groups is None


def cannot_run(x: QArray, w: QArray, *_args: Any, **_options: Any) -> str | None:
    if x.codes.dtype != w.codes.dtype and jax.__version_info__ < (0, 11):
        return "needs jax 0.11 to multiply E4M3 by E5M2"
    return None


def is_slower(x: QArray, w: QArray, *_args: Any, **_options: Any) -> str | None:
    if math.prod(x.shape[:-1]) < 256 and any(
        length % multiple for length, multiple in zip(w.shape, _TMA_MULTIPLES[1:], strict=True)
    ):
        return f"would copy w to pad {w.shape} to multiples of {_TMA_MULTIPLES[1:]}, which few rows do not repay"
    return None


def linear(
    x: QArray,
    w: QArray,
    bias: jax.Array | None,
    _groups: None,
    *,
    out_dtype: np.dtype[Any],
    fast_accum: bool,
    device: Device,
) -> jax.Array:
    left, right = Side.of(x, ()), Side.of(w, ())
    x_codes, w_codes = left.values[0], right.values[0]
    sizes = len(x_codes), len(w_codes), w_codes.shape[1]
    tile = choose_tiling(*sizes, fast_accum, device)
    # The copy engine clips whole tiles at an array's edge. The interpreter does not.
    m, n, k = map(round_up, sizes, (tile.m, tile.n, tile.k) if device.interprets else _TMA_MULTIPLES)
    x_rows = m if m < _STAGE_ROWS else round_up(m, _STAGE_ROWS)
    schedule = Schedule(m, n, k, tile, device.cores)
    out = _matmul(
        pad_to(x_codes, (x_rows, k)),
        pad_to(w_codes, (n, k)),
        Writer.prepare(schedule, left.row_scales[0], right.row_scales[0], bias),
        schedule,
        out_dtype,
        fast_accum,
        device.interprets,
    )
    return out[: sizes[0], : sizes[1]].reshape(*x.shape[:-1], sizes[1])


def _matmul(
    x: jax.Array,
    w: jax.Array,
    factors: Sequence[jax.Array],
    schedule: Schedule,
    out_dtype: np.dtype[Any],
    fast_accum: bool,
    interpret: bool,
) -> jax.Array:
    tile = schedule.tile
    writer_scratch, writer_bytes = Writer.scratch(schedule, factors, out_dtype)
    stages = pipeline.stages_beside(writer_bytes, (tile.m + tile.n) * tile.k)
    # Rows of a stage past M are never loaded: what they hold reaches only rows that are never stored.
    x_rows = tile.m if tile.shared else min(tile.m, round_up(schedule.m, _STAGE_ROWS))

    def kernel(x_ref: Any, w_ref: Any, *refs: Any, ring: Sequence[Any], writer: Any) -> None:
        *factor_refs, out_ref = refs
        stage_ring = Ring(*ring)

        def copies(place: Place, step: jax.Array, x_stage: Any, w_stage: Any) -> list[Copy]:
            depth, columns = pl.ds(step * tile.k, tile.k), pl.ds(place.column, tile.n)
            return [
                ("w", w_ref.at[depth, columns] if interpret else w_ref.at[columns, depth], w_stage),
                ("x", x_ref.at[pl.ds(place.row, x_rows), depth], x_stage.at[:x_rows]),
            ]

        def compute(group: jax.Array) -> None:
            output = Writer(tile, group, factor_refs, out_ref, *writer)

            def multiply(accumulator: Any, x_stage: Any, w_stage: Any, slab: int, depth: slice) -> None:
                rows = pl.ds((group * tile.slabs + slab) * SLAB, SLAB)
                columns = w_stage.at[depth] if interpret else w_stage.at[:, depth].transpose((1, 0))
                plgpu.wgmma(accumulator, x_stage.at[rows, depth], columns)

            @pl.loop(np.int32(0), schedule.turns())
            def _(turn: jax.Array) -> None:
                place = schedule.place(turn)
                output.prefetch(place.row, place.column)
                work = tile, turn * schedule.steps, schedule.steps
                if fast_accum or tile.slabs == 1:
                    sums = (_sum_fast if fast_accum else _sum_accurately)(stage_ring, multiply, *work)
                else:
                    sums = _sum_two_slabs(stage_ring, group, *work)
                output.write(sums, place.row, place.column)

            output.finish()

        pipeline.specialize(tile, lambda: stage_ring.fill(schedule, copies), compute)

    # jax 0.10's interpreter cannot transpose a stage, so it is given w transposed.
    w_stages = (stages, tile.k, tile.n) if interpret else (stages, tile.n, tile.k)
    w_memory = plgpu.SMEM(w_stages, w.dtype) if interpret else plgpu.SMEM(w_stages, w.dtype, transforms=_SWIZZLED)
    scratch = {
        "ring": (
            plgpu.SMEM((stages, tile.m, tile.k), x.dtype, transforms=_SWIZZLED),
            w_memory,
            *Ring.barriers(tile, stages, copies=2),
        ),
        "writer": writer_scratch,
    }
    out = jax.ShapeDtypeStruct((schedule.m, schedule.n), out_dtype)
    call = pipeline.launch(kernel, schedule, out, scratch, name="matmul_hopper", interpret=interpret)
    return call(x, w.T if interpret else w, *factors)


def _sum_fast(ring: Ring, multiply: Multiply, tile: Tiling, first: jax.Array, steps: int) -> list[jax.Array]:
    """Leaves the whole sum to the tensor cores, with one step always in flight."""

    def run(*accumulators: Any) -> list[jax.Array]:
        @pl.loop(first, first + steps)
        def _(step: jax.Array) -> None:
            stage = ring.acquire(step)
            for slab, accumulator in enumerate(accumulators):
                multiply(accumulator, *stage, slab, slice(None))
            plgpu.wgmma_wait(tile.slabs)
            pl.when(step > first)(lambda: ring.release(step - 1))

        sums = [accumulator[...] for accumulator in accumulators]
        ring.release(first + steps - 1)
        return sums

    return pl.run_scoped(run, *[plgpu.ACC((SLAB, tile.n), F32)] * tile.slabs)


def _sum_accurately(ring: Ring, multiply: Multiply, tile: Tiling, first: jax.Array, steps: int) -> list[jax.Array]:
    """Adds the tensor cores' sum of each chunk into f32. While one warpgroup adds, the other has the cores."""

    def add_step(step: jax.Array, total: jax.Array) -> jax.Array:
        stage = ring.acquire(step)

        def add_chunks(*chunks: Any) -> jax.Array:
            for index, chunk in enumerate(chunks):
                multiply(chunk, *stage, 0, slice(index * CHUNK, (index + 1) * CHUNK))
            parts = [chunk[...] for chunk in chunks]
            ring.release(step)
            return functools.reduce(jnp.add, parts, total)

        return pl.run_scoped(add_chunks, *[plgpu.ACC((SLAB, tile.n), F32)] * (tile.k // CHUNK))

    return [lax.fori_loop(first, first + steps, add_step, jnp.zeros((SLAB, tile.n), F32))]


def _sum_two_slabs(ring: Ring, group: jax.Array, tile: Tiling, first: jax.Array, steps: int) -> list[jax.Array]:
    """The same for a tile that fills the registers, whose stage is one chunk deep."""
    x, w = (assembly.shared_address(stages, _SWIZZLED) for stages in (ring.x, ring.w))
    x += group * tile.slabs * SLAB * CHUNK

    def add_step(step: jax.Array, sums: jax.Array) -> jax.Array:
        ring.acquire(step)
        addresses = x + ring.slot(step) * (tile.m * CHUNK), w + ring.slot(step) * (tile.n * CHUNK)
        sums = fp8_sums.add_stage(tile, (ring.x.dtype, ring.w.dtype), sums, *addresses, {})
        ring.release(step)
        return sums

    return assembly.as_accumulators(lax.fori_loop(first, first + steps, add_step, fp8_sums.zeros(tile)), (SLAB, tile.n))
