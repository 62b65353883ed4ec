"""Products with weights in any format, of any M, N and K.

Pallas Triton cannot reach the FP8 tensor cores, so codes are widened, exactly, to 16 bits. The order of a sum does not
depend on N, so a slice of w's rows gives the bits of the whole product.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jax.experimental import pallas as pl

from jaxq.formats.bits import from_bits, to_bits
from jaxq.formats.dtypes import BF16, F16, F32, FP8_DTYPES
from jaxq.formats.elements import ELEMENTS
from jaxq.formats.epilogue import epilogue
from jaxq.formats.qarray import Operand, QArray
from jaxq.gpu.triton.launch import launch, store
from jaxq.ops.matmul.product import Product
from jaxq.ops.matmul.reference import result_shape
from jaxq.ops.matmul.six_bits import without_fp6
from jaxq.ops.matmul.triton.decode import Source
from jaxq.runtime.device import HOPPER, Device
from jaxq.runtime.groups import Groups

_WIDTHS = (16, 32, 64, 128)
_BF16_PARTS = {F16: 2, F32: 3}


@dataclasses.dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    k: int
    stages: int
    warps: int = 4


def cannot_run(x: Operand, w: Operand, _bias: object, groups: Groups | None, **_options: object) -> str | None:
    if not isinstance(w, QArray) and groups is None:
        return "needs quantized weights"
    formats = [each.format for each in (x, w) if isinstance(each, QArray)]
    if unknown := [each.element for each in formats if each.element not in ELEMENTS]:
        return f"cannot decode {unknown[0]}"
    if _has_nibbles(x) and not _has_nibbles(w):
        return "needs 4-bit weights for 4-bit activations"
    if isinstance(x, QArray) and x.format.block[0] not in (1, None) and x.ndim > 2:
        return f"needs one matrix for blocks of {x.format.block}, not shape {x.shape}"
    widths = {(each.has_wide_scales, each.block[1]) for each in formats if each.block[1]}
    for is_wide, width in widths:
        if width not in _WIDTHS[is_wide:]:
            return f"needs blocks whose width is a power of two from {_WIDTHS[is_wide]} to 128, not {width}"
        if is_wide and any(other > width for other_is_wide, other in widths if not other_is_wide):
            return "needs blocks with wide scales to be at least as wide as the other operand's"
    return None


def _has_nibbles(operand: Operand) -> bool:
    return isinstance(operand, QArray) and operand.format.codes.bits == 4


def choose_tiling(m: int, n: int, k: int, x: Source, w: Source, device: Device) -> Tiling:
    itemsize = _dot_dtype(x.dtype, w.dtype, device).itemsize
    if m > 64:  # A scale for each step takes a second accumulator.
        tile = Tiling(128, 128, 128 // itemsize, 3, warps=8 if x.scales_each_step or w.scales_each_step else 4)
    else:  # Memory is the limit: every SM needs a share of w, and many bytes of it in flight.
        rows, columns = max(16, pl.next_power_of_2(m)), 64 if n >= 128 * device.sm_count else 32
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


def _dot_dtype(x_dtype: np.dtype, w_dtype: np.dtype, device: Device) -> np.dtype:
    """On Hopper, Triton widens FP8 itself, and sooner than a cast does. Elsewhere it might sum FP8 coarsely."""
    if x_dtype == w_dtype != F32 and device.capability == HOPPER:
        return x_dtype
    return F16 if {x_dtype, w_dtype} <= {F16, *FP8_DTYPES} else BF16


def _exact_parts(values: jax.Array, dtype: np.dtype) -> list[jax.Array]:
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
    x: Operand,
    w: Operand,
    bias: jax.Array | None,
    groups: Groups | None,
    *,
    out_dtype: np.dtype,
    fast_accum: bool,
    device: Device,
) -> jax.Array:
    del fast_accum  # 16-bit tensor cores always sum in f32.
    product = Product.of(without_fp6(x), without_fp6(w), bias, groups)
    (m, n, k), batch, x_members = product.sizes, product.batch, product.x_members
    sources = [Source.of(side, int(product.w.codes_per_byte)) for side in (product.x, product.w)]
    wide = _dot_dtype(sources[0].dtype, sources[1].dtype, device)
    tile = choose_tiling(groups.height if groups else m, n, k, sources[0], sources[1], device)
    inputs, structure = jax.tree.flatten((sources, product.bias, groups))
    parts = pl.cdiv(groups.height if groups else m, tile.m)

    def kernel(*refs: Ref) -> None:
        (left, right), bias_ref, group_refs = jax.tree.unflatten(structure, refs[:-1])
        i, j, member = map(pl.program_id, range(3))
        matrix, top, end = member, i * tile.m, m
        if group_refs:
            expert, top, end = (group_refs.tiles[field, lax.div(i, np.int32(parts))] for field in range(3))
            matrix, top = expert * batch + member, top + lax.rem(i, np.int32(parts)) * tile.m
        rows, columns = top + jnp.arange(tile.m, dtype=jnp.int32), j * tile.n + jnp.arange(tile.n, dtype=jnp.int32)
        # Past an edge, any row will do.
        x_rows = jnp.minimum(rows, m - 1) * x_members + lax.rem(member, np.int32(x_members))
        w_rows = jnp.minimum(columns, n - 1)

        def add_step(step: jax.Array, sums: jax.Array) -> jax.Array:
            x_tiles, x_factor = left.tiles(0, x_rows, step, tile.k, device)
            w_tiles, w_factor = right.tiles(matrix, w_rows, step, tile.k, device)
            factors = [jnp.expand_dims(each, axis) for each, axis in ((x_factor, 1), (w_factor, 0)) if each is not None]
            total = jnp.zeros_like(sums) if factors else sums
            for x_tile, w_tile in zip(x_tiles, w_tiles, strict=True):
                for pair in itertools.product(_exact_parts(x_tile, wide), _exact_parts(w_tile, wide)):
                    total += lax.dot_general(*pair, (((1,), (1,)), ((), ())), preferred_element_type=F32)
            return sums + total * functools.reduce(jnp.multiply, factors) if factors else total

        @pl.when(top < end)
        def _() -> None:
            sums = lax.fori_loop(np.int32(0), np.int32(pl.cdiv(k, tile.k)), add_step, jnp.zeros((tile.m, tile.n), F32))
            scale = _vector(left.row_scales, 0, x_rows)[:, None] * _vector(right.row_scales, matrix, w_rows)[None, :]
            y = epilogue(
                sums, scale, None if bias_ref is None else _vector(bias_ref, matrix, w_rows)[None, :], out_dtype
            )
            mask = (rows < end)[:, None] & (columns < n)[None, :]
            store(refs[-1].at[pl.ds(top, tile.m), member, pl.ds(j * tile.n, tile.n)], y, mask)

    (out,) = launch(
        kernel,
        [(array, pl.BlockSpec()) for array in inputs],
        [(jax.ShapeDtypeStruct((m, batch, n), out_dtype), pl.BlockSpec())],
        name="matmul",
        grid=(parts * (groups.tiles.shape[1] if groups else 1), pl.cdiv(n, tile.n), batch),
        device=device,
        warps=tile.warps,
        stages=tile.stages,
    )
    return out.reshape(result_shape(x, w, groups))


def _vector(ref: Ref, matrix: jax.Array | int, rows: jax.Array) -> jax.Array:
    """In f32. An axis of length one stands for any length, and no ref for ones."""
    if ref is None:
        return jnp.ones(1, F32)
    return ref[matrix if ref.shape[0] > 1 else 0, rows if ref.shape[1] > 1 else slice(None)].astype(F32)
