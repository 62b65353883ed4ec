"""The kernel of the packed product."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jax.experimental import pallas as pl

from jaxq.formats.typing import Memory
from jaxq.gpu.mosaic.indices import divide
from jaxq.gpu.mosaic.pipeline import Load, Pipeline, Staged, Turn, launch
from jaxq.gpu.mosaic.scheduler import TileScheduler, WorkTile
from jaxq.ops.matmul.mosaic.packed.mainloop import Mainloop
from jaxq.ops.matmul.product import Product
from jaxq.runtime.padding import WITHIN_EXTENT


def matmul(
    product: Product, mainloop: type[Mainloop], scheduler: TileScheduler, out_dtype: np.dtype, interpret: bool
) -> jax.Array:
    """[M, batch, N]. TMA must be able to read the operands."""
    tile, x, w = scheduler.tile, product.x.values, product.w.values
    x_stage = Staged.in_spans(mainloop.x_rows(tile), tile.k, x.dtype, is_swizzled=not interpret)
    w_rows, w_length = (tile.k, tile.n) if product.w.is_transposed else (tile.n, tile.k)
    w_stage = Staged.in_spans(w_rows, w_length // product.w.codes_per_byte, w.dtype, is_swizzled=not interpret)
    x_spans, x_rows, x_span = x_stage.shape
    # Unless it is FP8, x has many spans, and each load costs the producer instructions.
    x_at_once = product.x.format is None and not interpret
    x_stages = [] if product.fusion.act_format else [x_stage._replace(loads=1) if x_at_once else x_stage]
    if x_stages and scheduler.can_overlap(x_rows) and product.x.format is None:  # Then x may be the caller's own.
        scheduler = dataclasses.replace(scheduler, overlaps=True)
    if x_stages:
        x = x.reshape(-1, product.x_members, *((x.shape[2] // x_span, x_span) if x_at_once else x.shape[2:]))

    def loads(gmem: Product, work: WorkTile, k: jax.Array, stage: list[Memory]) -> list[Load]:
        x_smem, w_smem, (shares_w, shares_x) = stage[0], stage[-1], (each > 1 for each in tile.cluster)
        top, across = (k * tile.k, divide(work.column, tile.n)) if product.w.is_transposed else (work.column, k)
        w_loads = _by_span(gmem.w.values.at[work.matrix, pl.ds(top, w_rows)], across, w_smem, shares_w)
        if not x_stages:
            return w_loads
        x_gmem = gmem.x.values.at[pl.ds(work.row, x_rows), work.member if product.x_members > 1 else 0]
        if not x_at_once:
            return w_loads + _by_span(x_gmem, k, x_smem, shares_x)
        return [*w_loads, Load(x_gmem.at[:, pl.ds(k * x_spans, x_spans)], x_smem.transpose((1, 0, 2)), shares_x)]

    def consume(pipeline: Pipeline, warpgroup: jax.Array, gmem: Product, out_gmem: Ref, scratch: Sequence[Ref]) -> None:
        _consume(mainloop(product=gmem, pipeline=pipeline, scratch=scratch, warpgroup=warpgroup), out_gmem)

    name = f"matmul_{product.w.format.name if product.w.format else 'codebook' if product.w.codebook else w.dtype}"
    return launch(
        name=name + WITHIN_EXTENT if scheduler.overlaps or (scheduler.extent and not x_stages) else name,
        scheduler=scheduler,
        inputs=dataclasses.replace(product, x=dataclasses.replace(product.x, values=x), groups=None),
        out=jax.ShapeDtypeStruct((scheduler.m, scheduler.batch, scheduler.n), out_dtype),
        operands=[*x_stages, w_stage],
        scratch=mainloop.scratch_types(scheduler, product, out_dtype),
        loads=loads,
        consume=consume,
        interpret=interpret,
    )


def _by_span(rows_gmem: Ref, index: jax.Array, smem: Ref, multicast: bool) -> list[Load]:
    """`index` counts whole stages along the rows."""
    spans, _, span = smem.shape
    return [Load(rows_gmem.at[:, pl.ds((index * spans + i) * span, span)], smem.at[i], multicast) for i in range(spans)]


def _consume(mainloop: Mainloop, out_gmem: Ref) -> None:
    """Scales are loaded a step ahead, even of a new tile, which hides their latency."""
    pipeline, epilogue = mainloop.pipeline, mainloop.epilogue(out_gmem)

    def first_scales(work: WorkTile) -> tuple[list[jax.Array], jax.Array]:
        return mainloop.scale_starts(work), jnp.asarray(pipeline.scheduler.k_range(work)[0])

    def compute_tile(turn: Turn, loaded: list[jax.Array]) -> list[jax.Array]:
        starts, of_next_tile = mainloop.scale_starts(turn.work), first_scales(turn.next_work)
        epilogue.prefetch(turn.work)

        def add_step(k: jax.Array, carry: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
            step = turn.step(k)
            if mainloop.waits_first:
                pipeline.wait(step)
            sums, scales = carry[0], mainloop.decode_scales(carry[1])
            pick = functools.partial(jnp.where, k == turn.k_range[1] - 1)
            loaded = mainloop.load_scales(*jax.tree.map(pick, of_next_tile, (starts, k + 1)))
            if not mainloop.waits_first:
                pipeline.wait(step)
            sums = mainloop.multiply(sums, pipeline.stage(step), k, scales)
            pipeline.release(step)
            return sums, loaded

        with jax.named_scope("mainloop"):
            sums, loaded = lax.fori_loop(*turn.k_range, add_step, (mainloop.zeros(), loaded))
        with jax.named_scope("epilogue"):
            mainloop.finish(sums, turn, epilogue)
        return loaded

    pipeline.for_each_tile(compute_tile, lambda work: mainloop.load_scales(*first_scales(work)))
    mainloop.drain()
