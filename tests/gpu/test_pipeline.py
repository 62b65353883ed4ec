"""What the products do not ask of the pipeline: a third operand, and another range of K for each tile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from jaxq.gpu.mosaic.pipeline import Load, Staged, launch
from jaxq.gpu.mosaic.scheduler import TileScheduler
from jaxq.gpu.mosaic.tiling import Tiling
from jaxq.runtime.device import device_for

TILES, SIDE = 7, 64


class Band(TileScheduler):
    """Tile i has the stages from i // 2 to i."""

    def k_range(self, work):
        index = lax.div(work.row, np.int32(SIDE))
        return index >> 1, index + 1


def banded_sums(a, b, c, interpret):
    def loads(inputs, work, k, stage):
        window = pl.ds(work.row, SIDE), pl.ds(k * SIDE, SIDE)
        return [Load(gmem.at[window], smem) for gmem, smem in zip(inputs, stage, strict=True)]

    def consume(pipeline, _warpgroup, _inputs, out_gmem, _scratch):
        def add_step(step, total):
            a, b, c = (smem[...] for smem in pipeline.wait(step))
            pipeline.release(step)
            return total + a * b + c

        def compute_tile(turn, _):
            out_gmem[pl.ds(turn.work.row, SIDE)] = lax.fori_loop(*turn.steps, add_step, jnp.zeros((SIDE, SIDE)))

        pipeline.for_each_tile(compute_tile, lambda _: None)

    return launch(
        name="band",
        scheduler=Band(TILES * SIDE, SIDE, TILES * SIDE, Tiling(SIDE, SIDE, 1, SIDE), sm_count=2),
        inputs=(a, b, c),
        out=jax.ShapeDtypeStruct((TILES * SIDE, SIDE), a.dtype),
        operands=[Staged((SIDE, SIDE), a.dtype)] * 3,
        scratch=(),
        loads=loads,
        consume=consume,
        interpret=interpret,
    )


@pytest.mark.unoptimized
def test_three_operands_over_a_band_of_k():
    if objection := (device := device_for()).cannot_run_mosaic():
        pytest.skip(objection)
    a, b, c = np.random.default_rng(0).integers(-8, 8, (3, TILES * SIDE, TILES * SIDE)).astype(np.float32)
    terms = (a * b + c).reshape(TILES, SIDE, TILES, SIDE)
    want = np.concatenate([terms[i, :, i // 2 : i + 1].sum(1) for i in range(TILES)])
    np.testing.assert_array_equal(jax.jit(banded_sums, static_argnums=3)(a, b, c, device.interprets), want)
