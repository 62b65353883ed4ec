"""The product `x @ w.T + bias`, summed in f32."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.dtypes import BF16, F32, FP8_DTYPES
from jaxq.formats.epilogue import epilogue, swiglu
from jaxq.formats.format import Format
from jaxq.formats.minifloat import widen
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.scales import fixed_scale
from jaxq.formats.typing import Memory, PyTree
from jaxq.ops.quantize.reference import dequantize, outer_scale, parts, quantize
from jaxq.runtime.gradients import straight_through
from jaxq.runtime.groups import Groups


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fusion:
    """The steps around a single product that its kernel may take over.

    Attributes:
        act_format: That to which x is rounded first.
        act_scale: A fixed scale for that.
        is_gated: Whether the result's halves are gate and up, which SwiGLU then joins.
        residual: If it is not, this is added to the rounded result.
    """

    act_format: Format | None = dataclasses.field(default=None, metadata={"static": True})
    act_scale: Memory = None
    is_gated: bool = dataclasses.field(default=False, metadata={"static": True})
    residual: Memory = None

    @property
    def has_join(self) -> bool:
        return self.is_gated or self.residual is not None

    def after_the_cast(self) -> "Fusion":
        return Fusion(is_gated=self.is_gated, residual=self.residual)

    def join(self, y: jax.Array) -> jax.Array:
        """The step after the product, in f32 and rounded once more."""
        if not self.has_join:
            return y

        def in_f32(widen: Callable[[jax.Array], jax.Array]) -> jax.Array:
            if self.is_gated:
                return swiglu(*jnp.split(widen(y), 2, -1))
            return widen(y) + widen(self.residual).reshape(y.shape)

        rounded = lax.optimization_barrier(lax.stop_gradient(in_f32(widen)).astype(y.dtype))
        return straight_through(rounded, in_f32(lambda each: each.astype(F32)))


def linear(
    x: Operand, w: Operand, bias: jax.Array | None, groups: Groups | None, *, out_dtype: np.dtype, fast_accum: bool
) -> jax.Array:
    """One of three products. A bias has w's shape, less K.

    Single: [..., K] with [N, K] to [..., N].
    Batched: [..., B, K] with [B, N, K] to [..., B, N].
    Grouped: [M, K] with [E, N, K] or [E, B, N, K] to [M, N] or [M, B, N]. Kernels leave other rows unwritten.
    """
    del fast_accum  # It allows a less accurate sum, and does not ask for one.
    return extend(functools.partial(_single, out_dtype=out_dtype), x, w, bias, groups)


def fused_linear(
    x: Operand, w: Operand, bias: jax.Array | None, fusion: Fusion, *, out_dtype: np.dtype, fast_accum: bool
) -> jax.Array:
    """A single product, with the steps around it. x is rounded here only to formats with no scales along K."""
    rows = x
    if format := fusion.act_format:
        assert not isinstance(x, QArray)
        matrix = x.reshape(-1, x.shape[-1])
        scale = outer_scale(matrix, format=format) if fusion.act_scale is None else fixed_scale(fusion.act_scale)
        scale = scale.reshape(-1, 1)
        rows = QArray(quantize(matrix, scale, None, format=format)[0], scale, None, format)
    y = linear(rows, w, bias, None, out_dtype=out_dtype, fast_accum=fast_accum)
    return fusion.join(y.reshape(result_shape(x, w, None)))


def transposed_linear(g: jax.Array, w: QArray) -> jax.Array:
    """bf16 [..., N] with [N, K] to bf16 [..., K]: the gradient in x."""
    return dot(widen(g), decode(w).T).astype(BF16)


def clear_rows(y: jax.Array, first: jax.Array) -> jax.Array:
    """A matrix, with zeros from this row on."""
    return jnp.where(jnp.arange(len(y), dtype=jnp.int32)[:, None] < first, y, jnp.zeros_like(y))


def result_shape(x: Operand, w: Operand, groups: Groups | None) -> tuple[int, ...]:
    return *x.shape[:-1], *(w.shape[1:-1] if groups else w.shape[-2:-1])


def extend(
    single: Callable[..., jax.Array], x: Operand, w: Operand, bias: jax.Array | None, groups: Groups | None
) -> jax.Array:
    def batched(x: Operand, w: Operand, bias: jax.Array | None) -> jax.Array:
        if w.ndim == 2:
            return single(x, w, bias)
        # A scale for the whole stack becomes one for each member.
        members = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (w.shape[0], *leaf.shape[1:])), w)
        return jax.vmap(single, (None if groups else -2, 0, 0), -2)(x, members, bias)

    return by_tile(batched, x, (w, bias), groups) if groups else batched(x, w, bias)


def _single(x: Operand, w: Operand, bias: jax.Array | None, *, out_dtype: np.dtype) -> jax.Array:
    (x_values, x_scale), (w_values, w_scale) = _factor(x), _factor(w)
    if x_values.dtype != w_values.dtype:
        x_values, w_values = widen(x_values), widen(w_values)
    leading = tuple(range(x.ndim - 1))
    scale = x_scale * jnp.expand_dims(w_scale[:, 0], leading)
    bias = None if bias is None else jnp.expand_dims(widen(bias), leading)
    # On a CPU, XLA lacks a bf16 dot for some layouts.
    sums = lax.platform_dependent(x_values, w_values, cpu=lambda x, w: dot(widen(x), widen(w)), default=dot)
    return epilogue_in_xla(sums, scale, bias, out_dtype)


def epilogue_in_xla(sums: jax.Array, scale: jax.Array, bias: jax.Array | None, dtype: np.dtype) -> jax.Array:
    """Without the barrier, XLA would hand a consumer that widens the result its unrounded value."""
    return lax.optimization_barrier(epilogue(sums, scale, bias, dtype))


def scales_after_sum(operand: Operand) -> bool:
    """Whether this is FP8 whose scale is the same all along K, so that a product can apply it last."""
    return isinstance(operand, QArray) and operand.format.block[1] is None and operand.format.element in FP8_DTYPES


def dot(x: jax.Array, w: jax.Array) -> jax.Array:
    return lax.dot_general(
        x, w, (((x.ndim - 1,), (1,)), ((), ())), precision=lax.Precision.HIGHEST, preferred_element_type=F32
    )


def decode(q: QArray) -> jax.Array:
    return dequantize(*parts(lax.stop_gradient(q)), format=q.format, dtype=F32).reshape(q.shape)


def _factor(operand: Operand) -> tuple[jax.Array, jax.Array]:
    """Values to multiply, and the scale that is left to apply to each row."""
    if isinstance(operand, QArray) and scales_after_sum(operand):
        return widen(operand.codes).astype(BF16), operand.scales  # Exact, and not XLA's FP8 dot, which sums coarsely.
    return decode(operand) if isinstance(operand, QArray) else operand, jnp.ones((1,) * operand.ndim, F32)


def by_tile(
    product: Callable[..., jax.Array], x: Operand, stacked: tuple[Operand, jax.Array | None], groups: Groups
) -> jax.Array:
    """`product(a tile's rows of x, *its expert's members of stacked)` for each tile; zeros for rows in none.

    Only one expert is ever decoded, in the backward pass too. Spare tiles are computed and dropped, since a branch on
    data could not be captured in a CUDA graph.
    """
    rows = x.shape[0]

    def take(tree: PyTree, length: int, index: jax.Array) -> PyTree:
        def leaf(each: jax.Array) -> jax.Array:
            if each.ndim and len(each) == length:
                return each.at[index].get(mode="fill", fill_value=0)
            return each[0] if each.ndim > index.ndim == 0 else each  # A scale that all share.

        return jax.tree.map(leaf, tree)

    @jax.checkpoint
    def tile_values(expert: jax.Array, index: jax.Array) -> jax.Array:
        return product(take(x, rows, index), *take(stacked, stacked[0].shape[0], expert))

    if not rows:
        return product(x, *take(stacked, stacked[0].shape[0], jnp.int32(0)))
    experts, tops, ends = groups.tiles
    index = tops[:, None] + jnp.arange(groups.height, dtype=jnp.int32)[None, :]
    index = jnp.where(index < ends[:, None], index, rows)
    values = lax.map(lambda tile: tile_values(*tile), (experts, index))
    return jnp.zeros((rows, *values.shape[2:]), values.dtype).at[index].set(values, mode="drop")
