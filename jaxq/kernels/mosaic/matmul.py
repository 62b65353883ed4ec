"""FP8 by FP8 on Hopper's tensor cores, scaled per tensor or per row, or 1x128 by 128x128."""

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

from jaxq import private_jax
from jaxq.formats.format import F32
from jaxq.formats.qarray import QArray
from jaxq.kernels.device import Device
from jaxq.kernels.mosaic import chunk_scales
from jaxq.kernels.mosaic.pipeline import BLOCK_AXIS, CLUSTER_AXIS, WARPGROUP_AXIS, Ring, Schedule, swizzled
from jaxq.kernels.mosaic.tiling import CHUNK, SLAB, Tiling, choose_tiling
from jaxq.kernels.mosaic.writer import ROW_MULTIPLE, Writer
from jaxq.kernels.operands import as_matrix
from jaxq.kernels.padding import pad_to, round_up
from jaxq.reference.linear import Operand, scales_after_sum

_SHARED_MEMORY = 227 * 1024 - 512  # Less the barriers.
_MOST_STAGES = 16
_TMA_MULTIPLES = (ROW_MULTIPLE, 16, CHUNK)  # Of M, N and K.
_STAGE_ROWS = 8  # A stage is filled in groups of this many rows. The copy engine clips only a lone group.

Multiply = Callable[[Any, Any, Any, int, slice], None]


def cannot_run(x: Operand, w: Operand, *_args: Any, **_options: Any) -> str | None:
    if not (scales_after_sum(x) and scales_after_sum(w)) and not chunk_scales.fit(x, w):
        return "needs both operands in FP8, scaled per tensor or per row, or 1x128 by 128x128"
    if (
        isinstance(x, QArray)
        and isinstance(w, QArray)
        and x.codes.dtype != w.codes.dtype
        and jax.__version_info__ < (0, 11)
    ):
        return "needs jax 0.11 to multiply E4M3 by E5M2"
    return None


def is_slower(x: QArray, w: QArray, *_args: Any, **_options: Any) -> str | None:
    if math.prod(x.shape[:-1]) < 256 and any(
        length % multiple for length, multiple in zip(w.shape, _TMA_MULTIPLES[1:], strict=True)
    ):
        return f"would copy w to pad {w.shape} to multiples of {_TMA_MULTIPLES[1:]}, which few rows do not repay"
    return None


def linear(
    x: QArray, w: QArray, bias: jax.Array | None, *, out_dtype: np.dtype[Any], fast_accum: bool, device: Device
) -> jax.Array:
    (x_codes, x_scale), (w_codes, w_scale) = as_matrix(x), as_matrix(w)
    sizes = len(x_codes), len(w_codes), w_codes.shape[1]
    in_blocks = chunk_scales.fit(x, w)
    fast_accum = fast_accum and not in_blocks
    tile = choose_tiling(*sizes, fast_accum, device, in_blocks)
    # The copy engine clips whole tiles at an array's edge. The interpreter does not.
    m, n, k = map(round_up, sizes, (tile.m, tile.n, tile.k) if device.interprets else _TMA_MULTIPLES)
    x_rows = m if m < _STAGE_ROWS else round_up(m, _STAGE_ROWS)
    schedule = Schedule(m, n, k, tile, device.cores)
    out = _matmul(
        pad_to(x_codes, (x_rows, k)),
        pad_to(w_codes, (n, k)),
        chunk_scales.prepare(x, w, schedule.grid[0] * tile.cluster[0] * tile.m) if in_blocks else [],
        Writer.prepare(schedule, *([jnp.asarray(np.ones(1, F32))] * 2 if in_blocks else (x_scale, w_scale)), bias),
        schedule,
        out_dtype,
        fast_accum,
        device.interprets,
    )
    return out[: sizes[0], : sizes[1]].reshape(*x.shape[:-1], sizes[1])


def _matmul(
    x: jax.Array,
    w: jax.Array,
    chunk_factors: Sequence[jax.Array],
    factors: Sequence[jax.Array],
    schedule: Schedule,
    out_dtype: np.dtype[Any],
    fast_accum: bool,
    interpret: bool,
) -> jax.Array:
    tile = schedule.tile
    writer_scratch, writer_bytes = Writer.scratch(schedule, factors, out_dtype)
    stages = min((_SHARED_MEMORY - writer_bytes) // ((tile.m + tile.n) * tile.k), _MOST_STAGES)
    # Rows of a stage past M are never loaded: what they hold reaches only rows that are never stored.
    x_rows = tile.m if tile.shared else min(tile.m, round_up(schedule.m, _STAGE_ROWS))

    def kernel(x_ref: Any, w_ref: Any, *refs: Any, ring: Sequence[Any], writer: Any) -> None:
        chunk_refs, (*factor_refs, out_ref) = refs[: len(chunk_factors)], refs[len(chunk_factors) :]
        stage_ring = Ring(*ring)
        group = lax.axis_index(WARPGROUP_AXIS)

        def w_source(column: jax.Array, depth: Any) -> Any:
            return w_ref.at[depth, pl.ds(column, tile.n)] if interpret else w_ref.at[pl.ds(column, tile.n), depth]

        def multiply(accumulator: Any, x_stage: Any, w_stage: Any, slab: int, depth: slice) -> None:
            rows = pl.ds((group * tile.slabs + slab) * SLAB, SLAB)
            columns = w_stage.at[depth] if interpret else w_stage.at[:, depth].transpose((1, 0))
            plgpu.wgmma(accumulator, x_stage.at[rows, depth], columns)

        @pl.when(group == tile.warpgroups)
        def _load() -> None:
            if tile.warpgroups > 1:
                plgpu.set_max_registers(40, action="decrease")
            stage_ring.fill(schedule, lambda row, depth: x_ref.at[pl.ds(row, x_rows), depth], w_source)

        @pl.when(group < tile.warpgroups)
        def _compute() -> None:
            if tile.warpgroups > 1:
                plgpu.set_max_registers(232, action="increase")
            output = Writer(tile, group, factor_refs, out_ref, *writer)

            @schedule.for_each_tile
            def _(first: jax.Array, row: jax.Array, column: jax.Array) -> None:
                output.prefetch(row, column)

                def factor(slab: int, chunk: jax.Array) -> chunk_scales.Factor:
                    return chunk_scales.for_slab(
                        chunk_refs, row + (group * tile.slabs + slab) * SLAB, column, chunk, interpret
                    )

                work = stage_ring, multiply, tile, first, schedule.steps
                sums = _sum_fast(*work) if fast_accum else _sum_accurately(*work, factor if chunk_refs else None)
                output.write(sums, row, column)

            output.finish()

    # jax 0.10's interpreter cannot transpose a stage, so it is given w transposed.
    w_stages = (stages, tile.k, tile.n) if interpret else (stages, tile.n, tile.k)
    w_memory = plgpu.SMEM(w_stages, w.dtype) if interpret else swizzled(w_stages, w.dtype)
    cluster: dict[str, Any] = {"cluster": (2,), "cluster_names": (CLUSTER_AXIS,)} if tile.shared else {}
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((schedule.m, schedule.n), out_dtype),
        scratch_types={
            "ring": (swizzled((stages, tile.m, tile.k), x.dtype), w_memory, *Ring.barriers(tile, stages)),
            "writer": writer_scratch,
        },
        grid=(schedule.clusters,),
        grid_names=(BLOCK_AXIS,),
        num_threads=tile.warpgroups + 1,
        thread_name=WARPGROUP_AXIS,
        kernel_name="jaxq_matmul_hopper",
        # Safe, since a thread only reads shared memory that the copy engine wrote, or only writes it for the engine.
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup, unsafe_no_auto_barriers=True
        ),
        interpret=private_jax.mosaic_interpreter() if interpret else None,
        **cluster,
    )(x, w.T if interpret else w, *chunk_factors, *factors)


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


def _sum_accurately(
    ring: Ring,
    multiply: Multiply,
    tile: Tiling,
    first: jax.Array,
    steps: int,
    factor: Callable[[int, jax.Array], chunk_scales.Factor] | None,
) -> list[jax.Array]:
    """Adds the tensor cores' sum of each chunk into f32. While one warpgroup adds, the other has the cores."""
    accumulators = [plgpu.ACC((SLAB, tile.n), F32)] * (tile.k // CHUNK)

    def factors_of(step: jax.Array) -> list[list[chunk_scales.Factor]]:
        numbers = [(step - first) * len(accumulators) + index for index in range(len(accumulators))]
        return [[factor(slab, number) for number in numbers] for slab in range(tile.slabs)] if factor else []

    def add_step(step: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        # Factors are loaded a step ahead and not touched until then, which hides their latency.
        (sums, factors), next_factors = carry, factors_of(step + 1)
        stage = ring.acquire(step)

        def add_slab(slab: int, *chunks: Any) -> jax.Array:
            for index, chunk in enumerate(chunks):
                multiply(chunk, *stage, slab, slice(index * CHUNK, (index + 1) * CHUNK))
            parts = [chunk[...] for chunk in chunks]
            if slab == tile.slabs - 1:
                ring.release(step)
            if factors:
                parts = [
                    part * lax.broadcast_in_dim(x_scale * w_scale, part.shape, (0,))
                    for part, (x_scale, w_scale) in zip(parts, factors[slab], strict=True)
                ]
            return functools.reduce(jnp.add, parts, sums[slab])

        sums = [pl.run_scoped(functools.partial(add_slab, slab), *accumulators) for slab in range(tile.slabs)]
        return sums, next_factors

    zeros = [jnp.zeros((SLAB, tile.n), F32)] * tile.slabs
    return lax.fori_loop(first, first + steps, add_step, (zeros, factors_of(first)))[0]
