"""Products with FP8 weights that are scaled per tensor or per row, of any M, N and K.

Pallas Triton cannot reach the FP8 tensor cores, so codes are widened, exactly, to 16 bits.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxq.formats.format import F16, F32, FP8_DTYPES
from jaxq.formats.qarray import QArray
from jaxq.kernels.device import HOPPER, Device
from jaxq.kernels.operands import as_matrix
from jaxq.kernels.triton.launch import inside, launch, load, store
from jaxq.reference.linear import Operand, epilogue, scales_after_sum


@dataclasses.dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    k: int
    stages: int


def cannot_run(x: Operand, w: Operand, *_args: Any, **_options: Any) -> str | None:
    if not scales_after_sum(w):
        return "needs FP8 weights scaled per tensor or per row"
    if not scales_after_sum(x) and (isinstance(x, QArray) or x.dtype == F32):
        return "needs activations in bf16, f16, or FP8 scaled per tensor or per row"
    return None


def choose_tiling(m: int, n: int, k: int, dtype: np.dtype[Any], device: Device) -> Tiling:
    if m > 64:
        rows, columns, depth = 128, 128, 128
    else:  # Memory is the limit: every core needs a share of w.
        rows, (columns, depth) = max(16, pl.next_power_of_2(m)), (64, 128) if n >= 128 * device.cores else (32, 256)
    depth = min(depth // dtype.itemsize, max(32, pl.next_power_of_2(k)))
    return Tiling(rows, columns, depth, stages=3 if m > 16 else 4)


def _dot_dtype(x_dtype: np.dtype[Any], w_dtype: np.dtype[Any], device: Device) -> np.dtype[Any]:
    """On Hopper, Triton widens FP8 itself, and sooner than a cast does. Elsewhere it might sum FP8 coarsely."""
    if x_dtype == w_dtype and device.capability == HOPPER:
        return x_dtype
    return F16 if x_dtype in FP8_DTYPES else x_dtype


def linear(
    x: Operand, w: QArray, bias: jax.Array | None, *, out_dtype: np.dtype[Any], fast_accum: bool, device: Device
) -> jax.Array:
    del fast_accum  # 16-bit tensor cores always sum in f32.
    (x_values, x_scale), (w_codes, w_scale) = as_matrix(x), as_matrix(w)
    (m, k), n = x_values.shape, w_codes.shape[0]
    wide = _dot_dtype(x_values.dtype, w_codes.dtype, device)
    tile = choose_tiling(m, n, k, wide, device)

    def kernel(x_ref: Any, w_ref: Any, x_scale_ref: Any, w_scale_ref: Any, bias_ref: Any, out_ref: Any) -> None:
        i, j = pl.program_id(0), pl.program_id(1)

        def add_step(step: jax.Array, sums: jax.Array) -> jax.Array:
            depth = pl.ds(step * tile.k, tile.k)
            x_tile = load(x_ref.at[:, depth], inside((tile.m, tile.k), (i, step), (m, k)))
            w_tile = load(w_ref.at[:, depth], inside((tile.n, tile.k), (j, step), (n, k)))
            return sums + lax.dot_general(
                x_tile.astype(wide), w_tile.astype(wide), (((1,), (1,)), ((), ())), preferred_element_type=F32
            )

        def vector(ref: Any, index: jax.Array, length: int) -> jax.Array:
            return load(ref, inside(ref.shape, (index,), (length,))).astype(F32)

        sums = lax.fori_loop(np.int32(0), np.int32(pl.cdiv(k, tile.k)), add_step, jnp.zeros((tile.m, tile.n), F32))
        scale = vector(w_scale_ref, j, n)[None, :]
        if x_scale_ref is not None:
            scale = vector(x_scale_ref, i, m)[:, None] * scale
        shift = None if bias_ref is None else vector(bias_ref, j, n)[None, :]
        store(out_ref, epilogue(sums, scale, shift, out_dtype), inside((tile.m, tile.n), (i, j), (m, n)))

    def along(vector: jax.Array | None, axis: int) -> tuple[jax.Array, pl.BlockSpec] | None:
        """One value for each row (axis 0) or column (axis 1) of the output, or one for all."""
        if vector is None:
            return None
        if vector.size == 1:
            return vector, pl.BlockSpec()
        return vector, pl.BlockSpec(((tile.m, tile.n)[axis],), lambda *position: (position[axis],))

    padded_k = pl.cdiv(k, tile.k) * tile.k
    (out,) = launch(
        kernel,
        [
            (x_values, pl.BlockSpec((tile.m, padded_k), lambda i, _: (i, 0))),
            (w_codes, pl.BlockSpec((tile.n, padded_k), lambda _, j: (j, 0))),
            along(x_scale, 0),
            along(w_scale, 1),
            along(bias, 1),
        ],
        [(jax.ShapeDtypeStruct((m, n), out_dtype), pl.BlockSpec((tile.m, tile.n), lambda i, j: (i, j)))],
        name="matmul",
        grid=(pl.cdiv(m, tile.m), pl.cdiv(n, tile.n)),
        device=device,
        stages=tile.stages,
    )
    return out.reshape(*x.shape[:-1], n)
