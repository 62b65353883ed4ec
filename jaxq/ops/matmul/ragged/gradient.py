"""The unrounded grouped product in bf16, for a derivative that runs on the kernels of training."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.qarray import Operand, QArray
from jaxq.ops.matmul.ragged import reference
from jaxq.ops.matmul.ragged.reference import in_blocks
from jaxq.ops.matmul.ragged.rows import BLOCK, Rows, take
from jaxq.ops.quantize.reference import dequantize, parts
from jaxq.runtime.dispatch import Target
from jaxq.runtime.partitioning import auto
from jaxq.runtime.transposes import with_transpose
from jaxq.runtime.trilinear import trilinear

_MOST_DECODED = 2**31  # Values of a packed stack. A larger one is decoded one expert at a time, without the kernels.


def has_kernels(target: Target, x: Operand, *stacks: Operand) -> bool:
    """On Auto axes, XLA must be able to split the derivative. The interpreter has effects, which `trilinear` cannot."""
    fits = all(math.prod(w.shape) <= _MOST_DECODED if isinstance(w, QArray) else w.dtype == BF16 for w in stacks)
    if x.dtype != BF16 or not fits or auto.mesh_of((x, stacks)) or target.device.interprets:
        return False
    return target.backend_for(reference.weight_gradient, x, stacks, x, out_dtype=BF16) == "mosaic"  # type: ignore[arg-type]


def smooth_product(target: Target, x: jax.Array, w: Operand, rows: Rows) -> jax.Array:
    """[rows, K] with [E, ..., K] to [rows, N]. A gradient must be zero in the padding."""
    if isinstance(w, QArray):
        w = dequantize(*parts(lax.stop_gradient(w)), format=w.format, dtype=BF16)
    w = w.reshape(len(w), -1, w.shape[-1])
    maps = (
        lambda x, w, bounds: target.run(reference.by_expert, [x], [w], None, bounds, out_dtype=BF16),
        lambda g, w, bounds: target.run(
            reference.by_expert, [g], [w], None, bounds, out_dtype=BF16, is_transposed=True
        ),
        lambda g, x, bounds: target.run(reference.weight_gradient, g, x, bounds, out_dtype=BF16),
    )
    return trilinear(maps, (len(x), w.shape[1]), x.astype(BF16), w, rows.bounds)


def biased(y: jax.Array, bias: jax.Array | None, rows: Rows, factors: jax.Array | None = None) -> jax.Array:
    """In f32, with each row's expert's bias, [E, ...], times the row's factor."""
    if bias is None:
        return y.astype(F32)
    spread = with_transpose(
        lambda bias, rows: jnp.repeat(bias[rows.owners], BLOCK, 0),
        lambda g, rows: rows.sum_by_expert(in_blocks(g).sum(1)),
        bias.astype(F32).reshape(len(bias), -1),
        rows,
    )
    return y.astype(F32) + (spread if factors is None else spread * factors)


def from_tokens(x: jax.Array, rows: Rows) -> jax.Array:
    """[T, width] to [rows, width]. It and `to_tokens` are each other's transpose, so neither needs atomic sums."""
    return with_transpose(_copied, _summed, x, rows)


def to_tokens(y: jax.Array, rows: Rows) -> jax.Array:
    return with_transpose(_summed, _copied, y, rows)


def _copied(x: jax.Array, rows: Rows) -> jax.Array:
    return take(x, rows.tokens)


def _summed(y: jax.Array, rows: Rows) -> jax.Array:
    return take(y, rows.positions).sum(1, F32).astype(y.dtype)
