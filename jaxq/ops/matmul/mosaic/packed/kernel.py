"""The kernel of the packed product."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import F32
from jaxq.gpu.mosaic import pipeline
from jaxq.gpu.mosaic.pipeline import Copy, Ring
from jaxq.gpu.mosaic.scheduler import Place, Schedule
from jaxq.ops.matmul.mosaic.packed.mainloop import PIECE, Share
from jaxq.ops.matmul.product import Product
from jaxq.runtime.shapes import round_up


def matmul(
    product: Product, method: type[Share], schedule: Schedule, out_dtype: np.dtype[Any], interpret: bool
) -> jax.Array:
    """[M, batch, N]. The copy engine must be able to read the operands."""
    tile, x, w = schedule.tile, product.x.values, product.w.values
    x_stage = _stage(method.x_rows(tile), tile.k, x.dtype)
    w_stage = _stage(tile.n, tile.k // product.w.codes_per_byte, w.dtype)
    scratch = method.scratch_types(tile)
    stages = pipeline.stages_beside(
        round_up(F32.itemsize * math.prod(scratch[0].shape), 1024) if scratch else 0,
        x.dtype.itemsize * math.prod(x_stage) + math.prod(w_stage),
    )
    # Unless it is FP8, x has many pieces, and each copy costs the loader instructions.
    x_at_once = product.x.format is None and not interpret
    x = x.reshape(-1, product.x_members, *((x.shape[2] // x_stage[2], x_stage[2]) if x_at_once else x.shape[2:]))

    def kernel(refs: Product, out_ref: Any, *, ring: Sequence[Any], scratch: Sequence[Any]) -> None:
        stage_ring, tiles = Ring(*ring), dataclasses.replace(schedule, groups=refs.groups)

        def copies(place: Place, step: jax.Array, x_target: Any, w_target: Any) -> list[Copy]:
            rows = refs.x.values.at[pl.ds(place.row, x_stage[1]), place.member if product.x_members > 1 else 0]
            w_copies = _by_piece("w", refs.w.values.at[place.matrix, pl.ds(place.column, tile.n)], step, w_target)
            if not x_at_once:
                return w_copies + _by_piece("x", rows, step, x_target)
            return [*w_copies, ("x", rows.at[:, pl.ds(step * x_stage[0], x_stage[0])], x_target.transpose((1, 0, 2)))]

        pipeline.specialize(
            tile,
            lambda: stage_ring.fill(tiles, copies),
            lambda group: _compute(method(refs, tile, stage_ring, scratch, group), tiles, out_ref),
        )

    ring = (
        method.stage_memory((stages, *x_stage), x.dtype),
        method.stage_memory((stages, *w_stage), w.dtype),
        *Ring.barriers(tile, stages, copies=w_stage[0] + (1 if x_at_once else x_stage[0])),
    )
    out = jax.ShapeDtypeStruct((schedule.m, schedule.batch, schedule.n), out_dtype)
    name = f"matmul_{product.w.format.name if product.w.format else 'codebook'}"
    call = pipeline.launch(kernel, schedule, out, {"ring": ring, "scratch": scratch}, name=name, interpret=interpret)
    return call(dataclasses.replace(product, x=dataclasses.replace(product.x, values=x)))


def _stage(rows: int, length: int, dtype: np.dtype[Any]) -> tuple[int, int, int]:
    width = min(length, PIECE // dtype.itemsize)
    return length // width, rows, width


def _by_piece(name: str, rows: Any, step: jax.Array, stage: Any) -> list[Copy]:
    pieces, _, width = stage.shape
    return [
        (name, rows.at[:, pl.ds((step * pieces + index) * width, width)], stage.at[index]) for index in range(pieces)
    ]


def _compute(share: Share, schedule: Schedule, out: Any) -> None:
    """Scales are loaded a step ahead, even of a new tile, which hides their latency."""

    def do_tile(turn: jax.Array, carry: tuple[Place, Any]) -> tuple[Place, Any]:
        (place, first_scales), next_place = carry, schedule.place(turn + 1)
        starts, next_starts = share.scale_starts(place), share.scale_starts(next_place)
        factors = share.load_factors(place)

        def do_step(step: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            sums, scales = carry[0], share.decode_scales(carry[1])
            pick = functools.partial(jnp.where, step == schedule.steps - 1)
            next_scales = share.load_scales(*jax.tree.map(pick, (next_starts, 0), (starts, step + 1)))
            number = turn * schedule.steps + step
            share.ring.acquire(number)
            sums = share.multiply(sums, share.ring.slot(number), scales)
            share.ring.release(number)
            return sums, next_scales

        sums, next_scales = lax.fori_loop(np.int32(0), np.int32(schedule.steps), do_step, (share.zeros(), first_scales))
        share.finish(out, sums, place, turn, factors)
        return next_place, next_scales

    first = schedule.place(jnp.int32(0))
    scales = share.load_scales(share.scale_starts(first), jnp.int32(0))
    lax.fori_loop(np.int32(0), schedule.turns(), do_tile, (first, scales))
