"""The unrounded product, whose derivative `straight_through` gives to the rounded one."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.qarray import Operand, QArray
from jaxq.ops.matmul.ragged import gradient as ragged
from jaxq.ops.matmul.ragged.rows import Rows
from jaxq.ops.matmul.reference import decode, dot, extend, transposed_linear
from jaxq.runtime.dispatch import Target
from jaxq.runtime.gradients import only_derivative, straight_through
from jaxq.runtime.groups import Groups
from jaxq.runtime.padding import Extent
from jaxq.runtime.partitioning import auto
from jaxq.runtime.transposes import with_transpose

Multiply = Callable[[jax.Array, Operand], jax.Array]


def _in_f32(x: jax.Array, w: Operand) -> jax.Array:
    return dot(x, _differentiable(w))


def smooth_linear(
    x: Operand,
    rounded_x: Operand,
    w: Operand,
    bias: jax.Array | None,
    groups: Groups | None,
    multiply: Multiply = _in_f32,
) -> jax.Array:
    """The f32 product of the values that `linear` saw, for its derivative."""

    def single(x: jax.Array, w: Operand, bias: jax.Array | None) -> jax.Array:
        y = multiply(x, w)
        return y if bias is None else y + jnp.expand_dims(bias.astype(F32), tuple(range(y.ndim - 1)))

    return extend(single, _as_seen(x, rounded_x), w, bias, groups)


def smooth_grouped(
    target: Target, x: Operand, rounded_x: Operand, w: Operand, bias: jax.Array | None, ends: jax.Array
) -> jax.Array:
    """The same in bf16, where `ragged.has_kernels`. The experts' rows have these ends."""

    def product(x: jax.Array, w: Operand, bias: jax.Array | None, ends: jax.Array) -> jax.Array:
        rows = Rows.of_ends(ends, len(x))
        y = ragged.smooth_product(target, ragged.from_tokens(x, rows), w, rows)
        return ragged.to_tokens(ragged.biased(y, bias, rows).astype(BF16), rows)

    like = jax.ShapeDtypeStruct((x.shape[0], w.shape[1]), BF16)
    return only_derivative(product, like, _as_seen(x, rounded_x).astype(BF16), w, bias, ends)


def multiply_for(target: Target, x: Operand, w: Operand, out_dtype: np.dtype) -> Multiply:
    """With a kernel for its transpose, if both gradients are bf16. On Auto axes, XLA must be able to split it."""
    if isinstance(x, QArray) or not isinstance(w, QArray) or w.ndim > 2 or {x.dtype, out_dtype} != {BF16}:
        return _in_f32
    g = jax.ShapeDtypeStruct((*x.shape[:-1], w.shape[0]), BF16)
    if auto.mesh_of((x, w)) or target.backend_for(transposed_linear, g, w) != "mosaic":  # type: ignore[arg-type]
        return _in_f32

    def transpose(g: jax.Array, constants: tuple[QArray, Extent | None]) -> jax.Array:
        return target.run_within(constants[1], transposed_linear, g.astype(BF16), constants[0]).astype(F32)

    return lambda x, w: with_transpose(lambda x, constants: _in_f32(x, constants[0]), transpose, x, (w, target.extent))


def _as_seen(x: Operand, rounded_x: Operand) -> jax.Array:
    values = _differentiable(rounded_x)
    return values if isinstance(x, QArray) else straight_through(values, x)


def _differentiable(operand: Operand) -> jax.Array:
    return decode(operand) if isinstance(operand, QArray) else operand.astype(F32)
