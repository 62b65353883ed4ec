"""Accurate FP8 sums in PTX: the tensor cores sum one K block, and that is promoted, by adding it into f32.

Pallas would clear an accumulator for each block, and leave ptxas free to keep two of them, which spills.
"""

import itertools
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.fragments import descriptor
from jaxq.gpu.mosaic.tiling import K_BLOCK, WGMMA_M, Tiling

_WGMMA_K = 32


def zeros(tile: Tiling) -> jax.Array:
    """A warpgroup's sums: an accumulator for each of its blocks of rows."""
    return ptx.zeros(tile.m_blocks * tile.n // 2)


def add_stage(
    tile: Tiling,
    elements: Sequence[np.dtype],
    sums: jax.Array,
    x: jax.Array,
    w: jax.Array,
    scales: Mapping[str, jax.Array],
) -> jax.Array:
    """x and w are addresses of [K blocks, rows, K_BLOCK]. Any scales are named `scale{K block}_{this thread's row}`."""
    count = tile.n // 2
    types = ".".join(ptx.NAMES[each] for each in elements)
    parts = ptx.vector_of(f"part{index}" for index in range(count))
    lines = [f".reg .f32 part<{count}>; .reg .b64 left, right; .reg .pred never; setp.lt.s32 never, $x, 0;"]
    for k_block, m_block in itertools.product(range(tile.k // K_BLOCK), range(tile.m_blocks)):
        lines.append("wgmma.fence.sync.aligned;")
        for column in range(0, K_BLOCK, _WGMMA_K):
            # So that ptxas starts no second sum early, each seems to need the last.
            add = "1" if column else "never" if k_block or m_block else "0"
            lines += [
                descriptor("left", "$x", (k_block * tile.m + m_block * WGMMA_M) * K_BLOCK + column),
                descriptor("right", "$w", k_block * tile.n * K_BLOCK + column),
                f"wgmma.mma_async.sync.aligned.m64n{tile.n}k{_WGMMA_K}.f32.{types} {parts}, left, right, {add}, 1, 1;",
            ]
        lines.append("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;")
        for index in range(count):
            total, scale = f"$sums[{m_block * count + index}]", f"$scale{k_block}_{2 * m_block + index // 2 % 2}"
            lines.append(
                f"fma.rn.f32 {total}, part{index}, {scale}, {total};"
                if scales
                else f"add.rn.f32 {total}, part{index}, {total};"
            )
    return ptx.run("\n".join(lines), {"sums": sums}, sums=sums, x=x, w=w, **scales)[0]
