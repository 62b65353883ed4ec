"""Products with weights in any format, of any M, N and K.

Pallas Triton cannot reach the FP8 tensor cores, so codes are widened, exactly, to 16 bits. The order of a sum does not
depend on N, so a slice of w's rows gives the bits of the whole product.
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxq.formats.bits import from_bits, to_bits
from jaxq.formats.format import BF16, F16, F32, FP8_DTYPES
from jaxq.formats.qarray import QArray
from jaxq.kernels.device import HOPPER, Device
from jaxq.kernels.triton.decode import Source
from jaxq.kernels.triton.launch import inside, launch, load, store
from jaxq.reference.linear import Operand, epilogue

_WIDTHS = (16, 32, 64, 128)
_BF16_PARTS = {F16: 2, F32: 3}


@dataclasses.dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    k: int
    stages: int
    warps: int = 4


def cannot_run(x: Operand, w: Operand, *_args: Any, **_options: Any) -> str | None:
    if not isinstance(w, QArray):
        return "needs quantized weights"
    if isinstance(x, QArray) and x.format.codes_per_byte > w.format.codes_per_byte:
        return "needs 4-bit weights for 4-bit activations"
    for q in (x, w):
        if isinstance(q, QArray) and q.format.block[1] is not None:
            if q.format.block[1] not in _WIDTHS[q.format.scale_dtype == F32 :]:
                return f"needs blocks whose width is a power of two up to 128, not {q.format.block}"
            if q.format.block[0] != 1 and q.ndim > 2:
                return f"needs one matrix for blocks of {q.format.block}, not shape {q.shape}"
    return None


def choose_tiling(m: int, n: int, k: int, x: Source, w: Source, device: Device) -> Tiling:
    itemsize = _dot_dtype(x.dtype, w.dtype, device).itemsize
    if m > 64:  # A scale for each step takes a second accumulator.
        tile = Tiling(128, 128, 128 // itemsize, 3, warps=8 if x.scales_each_step or w.scales_each_step else 4)
    else:  # Memory is the limit: every core needs a share of w, and many bytes of it in flight.
        rows, columns = max(16, pl.next_power_of_2(m)), 64 if n >= 128 * device.cores else 32
        # With two phases, the depth sets the order of the sum, and so must not depend on N.
        depth = 128 if rows > 16 or x.dtype in _BF16_PARTS else 256 if columns == 64 and w.phases == 1 else 512
        tile = Tiling(rows, columns, depth, 3)
    depth = _fit_depth(tile.k, k, (x, w))
    return dataclasses.replace(tile, k=depth, stages=tile.stages + (depth < tile.k))


def _fit_depth(depth: int, k: int, sources: tuple[Source, Source]) -> int:
    """A step holds whole blocks of scales that go into the values, and lies within one block of any other."""
    widths = [(each.scales_each_step, each.block_width) for each in sources if each.block_width]
    depth = max([min(depth, max(64, pl.next_power_of_2(k))), *(width for each_step, width in widths if not each_step)])
    return min([depth, *(width for each_step, width in widths if each_step)])


def _dot_dtype(x_dtype: np.dtype[Any], w_dtype: np.dtype[Any], device: Device) -> np.dtype[Any]:
    """On Hopper, Triton widens FP8 itself, and sooner than a cast does. Elsewhere it might sum FP8 coarsely."""
    if x_dtype == w_dtype and device.capability == HOPPER:
        return x_dtype
    return F16 if {x_dtype, w_dtype} <= {F16, *FP8_DTYPES} else BF16


def _exact_parts(values: jax.Array, dtype: np.dtype[Any]) -> list[jax.Array]:
    """Arrays of the dot's type that add up to the values, the smallest first."""
    if values.dtype == dtype or values.dtype in FP8_DTYPES:
        return [values if values.dtype == dtype else values.astype(F32 if dtype == BF16 else dtype).astype(dtype)]
    parts: list[jax.Array] = []
    rest = values.astype(F32)
    for _ in range(_BF16_PARTS[values.dtype]):
        high = from_bits(to_bits(rest) & -0x10000)
        parts.insert(0, high.astype(BF16))
        rest = rest - high
    return parts


def linear(
    x: Operand, w: QArray, bias: jax.Array | None, *, out_dtype: np.dtype[Any], fast_accum: bool, device: Device
) -> jax.Array:
    del fast_accum  # 16-bit tensor cores always sum in f32.
    left, right = (Source.of(each, w.format.codes_per_byte) for each in (x, w))
    m, (n, k) = left.rows, w.shape
    wide = _dot_dtype(left.dtype, right.dtype, device)
    tile = choose_tiling(m, n, k, left, right, device)
    steps = pl.cdiv(k, tile.k)

    def kernel(*refs: Any) -> None:
        *operand_refs, x_scale, w_scale, bias_ref, out_ref = refs
        x_refs, w_refs = operand_refs[: len(left.arrays) + 1], operand_refs[len(left.arrays) + 1 :]
        i, j = pl.program_id(0), pl.program_id(1)

        def add_step(step: jax.Array, sums: jax.Array) -> jax.Array:
            x_tiles, x_factor = left.tiles(x_refs, i, step, tile.k, device)
            w_tiles, w_factor = right.tiles(w_refs, j, step, tile.k, device)
            factors = [jnp.expand_dims(each, axis) for each, axis in ((x_factor, 1), (w_factor, 0)) if each is not None]
            total = jnp.zeros_like(sums) if factors else sums
            for x_tile, w_tile in zip(x_tiles, w_tiles, strict=True):
                for pair in itertools.product(_exact_parts(x_tile, wide), _exact_parts(w_tile, wide)):
                    total += lax.dot_general(*pair, (((1,), (1,)), ((), ())), preferred_element_type=F32)
            return sums + total * functools.reduce(jnp.multiply, factors) if factors else total

        def vector(ref: Any, index: jax.Array, length: int) -> jax.Array:
            return jnp.ones(1, F32) if ref is None else load(ref, inside(ref.shape, (index,), (length,))).astype(F32)

        zeros = jnp.zeros((tile.m, tile.n), F32)
        sums = lax.fori_loop(np.int32(0), np.int32(steps), add_step, zeros)
        scale = vector(x_scale, i, m)[:, None] * vector(w_scale, j, n)[None, :]
        shift = None if bias_ref is None else vector(bias_ref, j, n)[None, :]
        y = epilogue(sums, scale, shift, out_dtype)
        store(out_ref, y, inside((tile.m, tile.n), (i, j), (m, n)))

    def rows_of(source: Source, axis: int) -> list[Any]:
        block = (tile.m, tile.n)[axis], steps * tile.k // source.phases
        scales = None if source.block_scales is None else (source.block_scales, pl.BlockSpec())
        spec = pl.BlockSpec(block, lambda *position: (position[axis], 0))
        return [*((array, spec) for array in source.arrays), scales]

    def along(vector: jax.Array | None, axis: int) -> tuple[jax.Array, pl.BlockSpec] | None:
        """One value for each row (axis 0) or column (axis 1) of the output, or one for all."""
        if vector is None:
            return None
        if vector.size == 1:
            return vector, pl.BlockSpec()
        return vector, pl.BlockSpec(((tile.m, tile.n)[axis],), lambda *position: (position[axis],))

    (out,) = launch(
        kernel,
        [*rows_of(left, 0), *rows_of(right, 1), along(left.row_scales, 0), along(right.row_scales, 1), along(bias, 1)],
        [(jax.ShapeDtypeStruct((m, n), out_dtype), pl.BlockSpec((tile.m, tile.n), lambda i, j: (i, j)))],
        name="matmul",
        grid=(pl.cdiv(m, tile.m), pl.cdiv(n, tile.n)),
        device=device,
        warps=tile.warps,
        stages=tile.stages,
    )
    return out.reshape(*x.shape[:-1], n)
