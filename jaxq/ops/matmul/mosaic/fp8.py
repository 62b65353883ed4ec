"""FP8 by FP8 on Hopper's tensor cores, scaled per tensor or per row."""

import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.dtypes import F32
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.typing import Memory, PyTree
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.epilogue.tma import ROW_MULTIPLE, TmaEpilogue
from jaxq.gpu.mosaic.pipeline import Load, Pipeline, Staged, Turn, launch
from jaxq.gpu.mosaic.scheduler import TileScheduler, WorkTile
from jaxq.gpu.mosaic.tiling import K_BLOCK, WGMMA_M
from jaxq.ops.matmul.mosaic import promotion
from jaxq.ops.matmul.mosaic.fp8_tiles import choose_tiling
from jaxq.ops.matmul.product import Product
from jaxq.ops.matmul.reference import scales_after_sum
from jaxq.runtime.device import Device
from jaxq.runtime.groups import Groups
from jaxq.runtime.padding import Extent
from jaxq.runtime.shapes import pad_to, round_up

_TMA_MULTIPLES = (ROW_MULTIPLE, 16, K_BLOCK // 2)  # Of M, N and K.
_STAGE_ROWS = 8  # A stage is filled in groups of this many rows. TMA clips only a lone group.

Multiply = Callable[[Ref, list[Ref], slice], None]  # Into an accumulator, from a stage, over some of its K.


def fits(x: Operand, w: Operand, groups: Groups | None) -> bool:
    return scales_after_sum(x) and scales_after_sum(w) and w.ndim == 2 and groups is None


def cannot_run(x: QArray, w: QArray, *_args: object, **_options: object) -> str | None:
    if x.codes.dtype != w.codes.dtype and jax.__version_info__ < (0, 11):
        return "needs jax 0.11 to multiply E4M3 by E5M2"
    return None


def yields_to_triton(x: QArray, w: QArray, *_args: object, **_options: object) -> str | None:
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
    out_dtype: np.dtype,
    fast_accum: bool,
    device: Device,
    extent: Extent | None = None,
) -> jax.Array:
    product = Product.of(x, w, bias, None)
    sizes = product.sizes
    tile = choose_tiling(*sizes, fast_accum, device)
    # TMA clips whole tiles at an array's edge. The interpreter does not.
    m, n, k = map(round_up, sizes, (tile.m, tile.n, tile.k) if device.interprets else _TMA_MULTIPLES)
    k = round_up(k, K_BLOCK) if k > sizes[2] else k  # If it is copied anyway, the wider swizzle is faster.
    scheduler = TileScheduler(m, n, k, tile, device.sm_count, extent=extent)
    out = _matmul(
        pad_to(product.x.values[0], (m if m < _STAGE_ROWS else round_up(m, _STAGE_ROWS), k)),
        pad_to(product.w.values[0], (n, k)),
        TmaEpilogue.padded(scheduler, {name: factor[0] for name, factor in product.factors.items()}),
        scheduler,
        out_dtype,
        fast_accum,
        device.interprets,
    )
    return out[: sizes[0], : sizes[1]].reshape(*x.shape[:-1], sizes[1])


def _matmul(
    x: jax.Array,
    w: jax.Array,
    factors: Mapping[str, jax.Array],
    scheduler: TileScheduler,
    out_dtype: np.dtype,
    fast_accum: bool,
    interpret: bool,
) -> jax.Array:
    tile, swizzled = scheduler.tile, _swizzled(math.gcd(scheduler.k, K_BLOCK))
    # Rows of a stage past M are never loaded: what they hold reaches only rows that are never stored.
    x_rows = tile.m if tile.cluster_size > 1 else min(tile.m, round_up(scheduler.m, _STAGE_ROWS))
    # jax 0.10's interpreter cannot transpose a stage, so it is given w transposed.
    w_stage = Staged((tile.k, tile.n), w.dtype) if interpret else Staged((tile.n, tile.k), w.dtype, swizzled)

    def loads(inputs: PyTree, work: WorkTile, k: jax.Array, stage: list[Ref]) -> list[Load]:
        (x_gmem, w_gmem, _), (x_smem, w_smem) = inputs, stage
        depth, columns = pl.ds(k * tile.k, tile.k), pl.ds(work.column, tile.n)
        return [
            Load(w_gmem.at[depth, columns] if interpret else w_gmem.at[columns, depth], w_smem, tile.cluster[0] > 1),
            Load(x_gmem.at[pl.ds(work.row, x_rows), depth], x_smem.at[:x_rows], tile.cluster[1] > 1),
        ]

    def consume(pipeline: Pipeline, warpgroup: jax.Array, inputs: PyTree, out_gmem: Ref, scratch: PyTree) -> None:
        epilogue = TmaEpilogue(tile=tile, factors=inputs[2], out_gmem=out_gmem, warpgroup=warpgroup, **scratch)

        def multiply(accumulator: Memory, stage: list[Ref], depth: slice) -> None:
            x_smem, w_smem = stage
            columns = w_smem.at[depth] if interpret else w_smem.at[:, depth].transpose((1, 0))
            plgpu.wgmma(accumulator, x_smem.at[pl.ds(warpgroup * WGMMA_M, WGMMA_M), depth], columns)

        def compute_tile(turn: Turn, _: None) -> None:
            epilogue.prefetch(turn.work)
            with jax.named_scope("mainloop"):
                if tile.m_blocks > 1:
                    sums = _promote_in_ptx(pipeline, turn, warpgroup)
                else:
                    sums = (accumulate if fast_accum else _promote)(pipeline, turn, multiply)
            with jax.named_scope("epilogue"):
                epilogue.store(sums, turn.work)

        pipeline.for_each_tile(compute_tile, lambda _: None)
        epilogue.drain()

    return launch(
        name="matmul_hopper",
        scheduler=scheduler,
        inputs=(x, w.T if interpret else w, factors),
        out=jax.ShapeDtypeStruct((scheduler.m, scheduler.n), out_dtype),
        operands=[Staged((tile.m, tile.k), x.dtype, swizzled), w_stage],
        scratch=TmaEpilogue.scratch(scheduler, factors, out_dtype),
        loads=loads,
        consume=consume,
        interpret=interpret,
    )


def _swizzled(width: int) -> tuple[plgpu.Transform, ...]:
    """As `wgmma` reads FP8. The width must divide K."""
    return plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(width)


def accumulate(pipeline: Pipeline, turn: Turn, multiply: Multiply) -> jax.Array:
    """Leaves the whole sum to the tensor cores, with one step always in flight."""
    first, stop = turn.steps

    def run(accumulator: Ref) -> jax.Array:
        @pl.loop(first, stop)
        def _(step: jax.Array) -> None:
            multiply(accumulator, pipeline.wait(step), slice(None))
            plgpu.wgmma_wait(1)
            pl.when(step > first)(lambda: pipeline.release(step - 1))

        sums = accumulator[...]
        pipeline.release(stop - 1)
        return sums

    return pl.run_scoped(run, plgpu.ACC((WGMMA_M, pipeline.scheduler.tile.n), F32))


def _promote(pipeline: Pipeline, turn: Turn, multiply: Multiply) -> jax.Array:
    """Adds the tensor cores' sum of each K block into f32. While one warpgroup adds, the other multiplies."""
    tile = pipeline.scheduler.tile

    def add_step(step: jax.Array, total: jax.Array) -> jax.Array:
        stage = pipeline.wait(step)

        def add_blocks(*accumulators: Ref) -> jax.Array:
            for index, accumulator in enumerate(accumulators):
                multiply(accumulator, stage, slice(index * K_BLOCK, (index + 1) * K_BLOCK))
            parts = [accumulator[...] for accumulator in accumulators]
            pipeline.release(step)
            return functools.reduce(jnp.add, parts, total)

        return pl.run_scoped(add_blocks, *[plgpu.ACC((WGMMA_M, tile.n), F32)] * (tile.k // K_BLOCK))

    return lax.fori_loop(*turn.steps, add_step, jnp.zeros((WGMMA_M, tile.n), F32))


def _promote_in_ptx(pipeline: Pipeline, turn: Turn, warpgroup: jax.Array) -> jax.Array:
    """The same for a tile that fills the registers, whose stage is one K block deep."""
    tile, elements = pipeline.scheduler.tile, [smem.dtype for smem in pipeline.smem]
    x, w = (ptx.shared_address(smem, _swizzled(K_BLOCK)) for smem in pipeline.smem)
    x += warpgroup * tile.m_blocks * WGMMA_M * K_BLOCK

    def add_step(step: jax.Array, sums: jax.Array) -> jax.Array:
        pipeline.wait(step)
        addresses = x + pipeline.stage(step) * (tile.m * K_BLOCK), w + pipeline.stage(step) * (tile.n * K_BLOCK)
        sums = promotion.add_stage(tile, elements, sums, *addresses, {})
        pipeline.release(step)
        return sums

    sums = lax.fori_loop(*turn.steps, add_step, promotion.zeros(tile))
    return ptx.as_accumulator(sums, (tile.m_blocks * WGMMA_M, tile.n))
