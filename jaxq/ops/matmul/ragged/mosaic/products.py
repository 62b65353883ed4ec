"""The three products on Hopper's tensor cores, in bf16 or in block FP8. No tile holds rows of two experts."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.minifloat import widen
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic.epilogue import TmaEpilogue
from jaxq.gpu.mosaic.fragments import SWIZZLE_BYTES, swizzle
from jaxq.gpu.mosaic.indices import divide, split
from jaxq.gpu.mosaic.pipeline import Load, Pipeline, Staged, Turn, launch
from jaxq.gpu.mosaic.scheduler import TileScheduler, WorkTile
from jaxq.gpu.mosaic.tiling import Tiling
from jaxq.ops.matmul.ragged.mosaic.mainloops import Fp8Mainloop, InterpretedMainloop, Mainloop
from jaxq.ops.matmul.ragged.mosaic.schedulers import BlockScheduler, RaggedScheduler
from jaxq.ops.matmul.ragged.reference import in_blocks
from jaxq.ops.matmul.ragged.rows import BLOCK, owners_of
from jaxq.runtime.device import Device
from jaxq.runtime.shapes import pad_to, round_up

_SPAN = SWIZZLE_BYTES // BF16.itemsize

Loads = Callable[..., list[Load]]  # `launch`'s, with the operands and the scheduler for its inputs.


def cannot_run(*_args: object, device: Device, **_options: object) -> str | None:
    return None if device.runs_mosaic_ptx else "needs jax 0.11"


def by_expert(
    xs: Sequence[Operand],
    ws: Sequence[Operand],
    bias: jax.Array | None,
    bounds: jax.Array,
    *,
    out_dtype: np.dtype,
    is_transposed: bool = False,
    device: Device,
) -> jax.Array:
    """The pairs follow one another along K, so they need not be joined in memory."""
    (m, k), n, tile = xs[0].shape, ws[0].shape[1 + is_transposed], _tiling(xs[0], device)
    columns, steps = _padded(n, device), pl.cdiv(k, tile.k)
    lefts, rights = ([_values(each, device) for each in side] for side in (xs, ws))
    left_scales = right_scales = None
    factors = {} if bias is None else {"bias": widen(bias)}
    if scales := [each.scales for each in xs if isinstance(each, QArray)]:
        left_scales = jnp.concatenate([in_blocks(each).mT for each in scales], 1).reshape(m // BLOCK, -1)
        right_scales = jnp.concatenate(list(map(_block_scales, ws)), 2)
    if (of_rows := _row_scales(ws[0])) is not None:
        factors["column_scale"] = of_rows

    def loads(gmem: PyTree, scheduler: BlockScheduler, work: WorkTile, k: jax.Array, stage: list[Ref]) -> list[Load]:
        (lefts, rights, scales), (pair, within) = gmem, split(k, steps)
        depth, own = pl.ds(within * tile.k, tile.k), pl.ds(work.column, tile.n)
        ways: list[tuple[bool, jax.Array | bool]] = [(False, True)]
        if tile.cluster[0] > 1:  # Two blocks share their loads of w, unless they belong to different experts.
            is_shared = scheduler.shares_matrix(work)
            ways = [(True, is_shared), (False, ~is_shared)]
        found = [] if scales is None else [Load(scales.at[divide(work.row, BLOCK), pl.ds(k * BLOCK, BLOCK)], stage[2])]
        for number, (left, right) in enumerate(zip(lefts, rights, strict=True)):
            is_due, matrix = pair == number, right.at[work.matrix, *((depth, own) if is_transposed else (own, depth))]
            found.append(Load(left.at[pl.ds(work.row, BLOCK), depth], stage[0], condition=is_due))
            found += [Load(matrix, stage[1], shares, is_due & holds) for shares, holds in ways]
        return found

    sizes = m, columns, len(xs) * steps * tile.k
    scheduler = BlockScheduler(*sizes, tile, device.sm_count, owners=owners_of(bounds, m // BLOCK), used=bounds[-1:])
    operands, sides = (lefts, rights, left_scales), (False, is_transposed)
    return _multiply("by_expert", scheduler, operands, right_scales, factors, loads, sides, out_dtype, device)[0, :, :n]


def weight_gradient(g: Operand, x: Operand, bounds: jax.Array, *, out_dtype: np.dtype, device: Device) -> jax.Array:
    (n, k), tile, is_fp8 = (g.shape[1], x.shape[1]), _tiling(g, device), isinstance(g, QArray)
    left, right = _values(g, device), _values(x, device)
    left_scales = pad_to(g.scales[..., 0], left.shape[:2]) if isinstance(g, QArray) else None
    right_scales = _block_scales(x).T if is_fp8 else None
    factors = {} if (of_rows := _row_scales(x)) is None else {"column_scale": of_rows[bounds[:-1]]}

    def loads(gmem: PyTree, _: TileScheduler, work: WorkTile, k: jax.Array, stage: list[Ref]) -> list[Load]:
        ([left], [right], scales), depth = gmem, k if is_fp8 else pl.ds(k * tile.k, tile.k)
        rows, columns = pl.ds(work.row, tile.m), pl.ds(work.column, tile.n)
        return [
            Load(left.at[depth, rows], stage[0]),
            Load(right.at[depth, columns], stage[1], tile.cluster[0] > 1),
            *([Load(scales.at[k, rows], stage[2])] if is_fp8 else []),
        ]

    sizes, stages = (left.shape[1], right.shape[1], left.size // left.shape[1]), bounds * (BLOCK // tile.k)
    scheduler = RaggedScheduler(*sizes, tile, device.sm_count, len(bounds) - 1, bounds=stages)
    operands, sides = ([left], [right], left_scales), (not is_fp8,) * 2
    out = _multiply("weight_gradient", scheduler, operands, right_scales, factors, loads, sides, out_dtype, device)
    return out[:, :n, :k]


def _multiply(
    name: str,
    scheduler: TileScheduler,
    operands: tuple[list[jax.Array], list[jax.Array], jax.Array | None],
    right_scales: jax.Array | None,
    of_columns: Mapping[str, jax.Array],
    loads: Loads,
    is_transposed: tuple[bool, bool],
    out_dtype: np.dtype,
    device: Device,
) -> jax.Array:
    """[batch, m, n]. The operands are what passes through the stages: the left ones, the right, and the left scales.

    The epilogue's factors `of_columns` are [matrices, n].
    """
    tile, is_fp8 = scheduler.tile, right_scales is not None
    kind = InterpretedMainloop if device.interprets else Fp8Mainloop if is_fp8 else Mainloop
    stored, pitch = kind.stored_tile(tile), round_up(scheduler.n, tile.n)
    factors = {name: pad_to(each, (len(each), pitch)).ravel() for name, each in of_columns.items()}
    stages = [
        _staged((tile.k, side) if turned else (side, tile.k), arrays[0].dtype, device)
        for side, turned, arrays in zip((tile.m, tile.n), is_transposed, operands[:2], strict=True)
    ]

    def consume(pipeline: Pipeline, warpgroup: jax.Array, gmem: PyTree, out_gmem: Ref, scratch: PyTree) -> None:
        mainloop = kind(pipeline=pipeline, warpgroup=warpgroup, is_transposed=is_transposed, scales_gmem=gmem[1])
        epilogue = TmaEpilogue(tile=stored, factors=gmem[2], out_gmem=out_gmem, warpgroup=warpgroup, **scratch)

        def compute_tile(turn: Turn, scale: jax.Array | None) -> jax.Array | None:
            work = mainloop.stored_work(turn.work)
            epilogue.prefetch(work._replace(column=work.matrix * pitch + work.column))
            with jax.named_scope("mainloop"):
                sums, scale = mainloop.sum(turn, scale)
            with jax.named_scope("epilogue"):
                dataclasses.replace(epilogue, out_gmem=out_gmem.at[work.member]).store(sums, work)
            return scale

        pipeline.for_each_tile(compute_tile, mainloop.first_scale)
        epilogue.drain()

    return launch(
        name=f"matmul_{name}",
        scheduler=scheduler,
        inputs=(operands, right_scales, factors, scheduler.tables),
        out=jax.ShapeDtypeStruct((scheduler.batch, scheduler.m, scheduler.n), out_dtype),
        operands=[*stages, *[Staged((tile.m,), F32)] * is_fp8],
        scratch=TmaEpilogue.scratch(dataclasses.replace(scheduler, tile=stored), factors, out_dtype),
        loads=lambda gmem, *step: loads(gmem[0], scheduler.reading(gmem[3]), *step),
        consume=consume,
        interpret=device.interprets,
    )


def _row_scales(right: Operand) -> jax.Array | None:
    """If it has one for each row. They are the result's columns', so they wait for the epilogue."""
    return right.scales[..., 0] if isinstance(right, QArray) and right.format.block[0] == 1 else None


def _block_scales(right: Operand) -> jax.Array:
    assert isinstance(right, QArray)
    shape = len(right.codes), *(pl.cdiv(each, BLOCK) for each in right.shape[1:])
    return right.scales if _row_scales(right) is None else jnp.ones_like(right.scales, shape=shape)


def _tiling(operand: Operand, device: Device) -> Tiling:
    depth = BLOCK if isinstance(operand, QArray) else _SPAN
    return Tiling(BLOCK, BLOCK, 1, depth) if device.interprets else Tiling(BLOCK, 2 * BLOCK, 2, depth, (2, 1))


def _padded(length: int, device: Device) -> int:
    """TMA clips whole tiles at an array's edge. The interpreter does not."""
    return round_up(length, BLOCK if device.interprets else _SPAN)


def _values(operand: Operand, device: Device) -> jax.Array:
    values = operand.codes if isinstance(operand, QArray) else operand
    return pad_to(values, (*values.shape[:-2], *(_padded(each, device) for each in values.shape[-2:])))


def _staged(shape: tuple[int, int], dtype: np.dtype, device: Device) -> Staged:
    if device.interprets:
        return Staged(shape, dtype)
    if dtype != BF16:
        return Staged(shape, dtype, swizzle(shape, dtype))
    return Staged(shape, dtype, (plgpu.TilingTransform((8, _SPAN)), plgpu.SwizzleTransform(SWIZZLE_BYTES)))
