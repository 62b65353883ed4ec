"""Scales that change every 128 of K, which multiply each chunk's sum as it is added into f32."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats import scales
from jaxq.formats.format import FP8_DTYPES
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import QArray
from jaxq.kernels.mosaic.tiling import CHUNK, SLAB
from jaxq.kernels.padding import pad_to
from jaxq.reference.linear import Operand

X_BLOCK, W_BLOCK = (1, CHUNK), (CHUNK, CHUNK)

Factor = tuple[jax.Array, jax.Array]


def fit(x: Operand, w: Operand) -> bool:
    return all(
        isinstance(q, QArray) and q.format.block == block and q.format.element in FP8_DTYPES and not q.format.two_level
        for q, block in ((x, X_BLOCK), (w, W_BLOCK))
    )


def prepare(x: QArray, w: QArray, rows: int) -> list[jax.Array]:
    """In f32: x's as [chunks, rows], so that a slab's lie together, and w's as they are."""
    x_scales, w_scales = _in_f32(x), _in_f32(w)
    return [pad_to(x_scales.T, (x_scales.shape[1], rows)), w_scales]


def for_slab(refs: Sequence[Any], row: jax.Array, column: jax.Array, chunk: jax.Array, interpret: bool) -> Factor:
    """The scales of x's rows, and w's. A tile lies within one of w's blocks, and past an edge any scale will do."""
    x_ref, w_ref = refs
    chunk = jnp.minimum(chunk, x_ref.shape[0] - 1)
    block = jnp.minimum(lax.div(column, np.int32(CHUNK)), w_ref.shape[0] - 1)
    rows = x_ref.at[chunk, pl.ds(row, SLAB)]
    if interpret:
        return rows[...], w_ref[block, chunk]
    index = () if jax.__version_info__ >= (0, 11) else ((),)
    return plgpu.load(rows, *index, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False), w_ref[block, chunk]


def _in_f32(q: QArray) -> jax.Array:
    matrix = q.scales.reshape(-1, q.scales.shape[-1])
    return matrix if matrix.dtype == np.float32 else scales.multiplier(matrix, None, q.format, PORTABLE)
