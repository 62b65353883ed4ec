"""Accurate FP8 sums in PTX: the tensor cores sum a chunk of K, and that is added into f32.

Pallas would clear an accumulator for each chunk, and leave ptxas free to keep two of them, which spills.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxq.gpu.mosaic import ptx as assembly
from jaxq.gpu.mosaic.tiling import CHUNK, SLAB, Tiling

_DEPTH = 32  # The K of one `wgmma`.


def zeros(tile: Tiling) -> jax.Array:
    """A warpgroup's sums. For each 8 columns of a slab, a thread holds two columns in each of two rows."""
    return assembly.zeros(tile.slabs * tile.n // 2)


def add_stage(
    tile: Tiling,
    elements: Sequence[np.dtype[Any]],
    sums: jax.Array,
    x: jax.Array,
    w: jax.Array,
    scales: Mapping[str, jax.Array],
) -> jax.Array:
    """x and w are addresses of [chunks, rows, CHUNK]. Any scales are named `scale{chunk}_{this thread's row}`."""
    count = tile.n // 2
    types = ".".join(assembly.NAMES[each] for each in elements)
    parts = assembly.vector_of(f"part{index}" for index in range(count))
    lines = [f".reg .f32 part<{count}>; .reg .b64 left, right; .reg .pred never; setp.lt.s32 never, $x, 0;"]
    for chunk, slab in itertools.product(range(tile.k // CHUNK), range(tile.slabs)):
        lines.append("wgmma.fence.sync.aligned;")
        for column in range(0, CHUNK, _DEPTH):
            # So that ptxas starts no second sum early, each seems to need the last.
            add = "1" if column else "never" if chunk or slab else "0"
            lines += [
                assembly.descriptor("left", "$x", (chunk * tile.m + slab * SLAB) * CHUNK + column),
                assembly.descriptor("right", "$w", chunk * tile.n * CHUNK + column),
                f"wgmma.mma_async.sync.aligned.m64n{tile.n}k{_DEPTH}.f32.{types} {parts}, left, right, {add}, 1, 1;",
            ]
        lines.append("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;")
        for index in range(count):
            total, scale = f"$sums[{slab * count + index}]", f"$scale{chunk}_{2 * slab + index // 2 % 2}"
            lines.append(
                f"fma.rn.f32 {total}, part{index}, {scale}, {total};"
                if scales
                else f"add.rn.f32 {total}, part{index}, {total};"
            )
    return assembly.run("\n".join(lines), {"sums": sums}, sums=sums, x=x, w=w, **scales)[0]
