"""The products' public functions."""

import dataclasses
import functools

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq.formats.dtypes import FP8_DTYPES, WIDE_DTYPES
from jaxq.formats.format import Format, get_format
from jaxq.formats.qarray import Operand, QArray
from jaxq.ops.matmul import reference
from jaxq.ops.matmul.fusion import fused
from jaxq.ops.matmul.reference import Fusion
from jaxq.ops.matmul.shards import linear_on
from jaxq.ops.quantize.api import quantize_on
from jaxq.runtime import arguments
from jaxq.runtime.dispatch import Target, target_for
from jaxq.runtime.gradients import straight_through
from jaxq.runtime.groups import Groups, ends_of
from jaxq.runtime.partitioning import is_on_a_mesh


def linear(
    x: ArrayLike | QArray,
    w: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    *,
    act_format: str | Format | None = None,
    act_scale: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    fast_accum: bool = False,
    backend: str | None = None,
) -> jax.Array:
    """Computes `x @ w.T + bias`, where the weight, the input or both may be quantized.

    The sum is in f32, and is rounded once. Gradients reach whatever is not a `QArray`.

    Args:
        x: `[..., K]`, floating point or a `QArray`.
        w: `[N, K]`, that is `[out, in]`, floating point or a `QArray`.
        bias: `[N]`.
        act_format: Quantizes x on the way in. The gradient passes straight through that rounding.
        act_scale: A fixed scale for that, as `quantize` takes it.
        residual: Is added to the rounded result, whose shape and type it must have.
        out_dtype: f32, f16, bf16, E4M3 or E5M2; FP8 saturates. By default x's type, or bf16 if x is a `QArray`.
        fast_accum: Trades accuracy for speed on Hopper's FP8 tensor cores. They then keep the whole sum, in about 14
            bits, and do not add it into f32 every 128 of K.
        backend: "mosaic", "scaled_dot", "triton" or "xla"; by default the fastest.

    Returns:
        `[..., N]`.

    Example:
        ```python
        x, w = jnp.ones((4, 32), jnp.bfloat16), jaxq.quantize(jnp.ones((8, 32)), "fp8_row")
        y = jaxq.linear(x, w, act_format="fp8_row")  # [4, 8], with both operands in FP8.
        ```
    """
    x, w, bias, fusion = _operands(x, w, bias, act_format, act_scale)
    out_dtype = arguments.out_dtype_for(out_dtype, x, WIDE_DTYPES + FP8_DTYPES * (residual is None))
    if residual is not None:
        residual = arguments.array("residual", residual, [out_dtype])
        arguments.shaped("residual", residual, (*x.shape[:-1], w.shape[0]), "the result's")
        fusion = dataclasses.replace(fusion, residual=residual)
    target = target_for("linear", backend, x, w).on_padded_rows()
    return _fused_linear(target, out_dtype, bool(fast_accum), x, w, bias, fusion)


def swiglu_linear(
    x: ArrayLike | QArray,
    gate_up: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    *,
    act_format: str | Format | None = None,
    act_scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Runs an MLP's gate and up projections as one product, and joins them as `silu(gate) * up`.

    Gate and up are the halves of `linear(x, gate_up, bias)`. They are joined in f32, and rounded once more.

    Args:
        x: `[..., K]`, floating point or a `QArray`.
        gate_up: `[2 * N, K]`, likewise: the gate's rows, and then up's.
        bias: `[2 * N]`.
        act_format: As for `linear`.
        act_scale: As for `linear`.
        out_dtype: f32, f16 or bf16. By default x's type, or bf16 if x is a `QArray`.
        backend: As for `linear`.

    Returns:
        `[..., N]`.

    Example:
        ```python
        gate, up = jnp.ones((2, 4, 32))
        hidden = jaxq.swiglu_linear(jnp.ones((2, 32)), jaxq.quantize(jnp.concatenate([gate, up]), "nvfp4"))  # [2, 4]
        ```
    """
    x, w, bias, fusion = _operands(x, gate_up, bias, act_format, act_scale)
    if w.shape[0] % 2:
        raise ValueError(f"gate_up has shape {w.shape}, but must have the gate's rows and then as many of up's")
    fusion, out_dtype = dataclasses.replace(fusion, is_gated=True), arguments.out_dtype_for(out_dtype, x)
    return _fused_linear(
        target_for("swiglu_linear", backend, x, w).on_padded_rows(), out_dtype, False, x, w, bias, fusion
    )


def _operands(
    x: ArrayLike | QArray,
    w: ArrayLike | QArray,
    bias: ArrayLike | None,
    act_format: str | Format | None,
    act_scale: ArrayLike | None,
) -> tuple[Operand, Operand, jax.Array | None, Fusion]:
    x, w = arguments.operand("x", x), arguments.operand("w", w)
    arguments.weight_for(x, w)
    bias = arguments.bias_for(bias, w)
    if act_format is None:
        if act_scale is not None:
            raise ValueError("act_scale is the scale for act_format; pass act_format too")
        return x, w, bias, Fusion()
    if isinstance(x, QArray):
        raise TypeError(f"x is already quantized to {x.format.name}; leave act_format out")
    format = get_format(act_format)
    return arguments.quantizable(x, format), w, bias, Fusion(format, arguments.scale("act_scale", act_scale, format))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _fused_linear(
    target: Target,
    out_dtype: np.dtype,
    fast_accum: bool,
    x: Operand,
    w: Operand,
    bias: jax.Array | None,
    fusion: Fusion,
) -> jax.Array:
    def step_by_step(target: Target, x: Operand, w: Operand, bias: jax.Array | None, fusion: Fusion) -> jax.Array:
        return fusion.join(linear_on(target, fusion.act_format, out_dtype, fast_accum, x, w, bias, fusion.act_scale))

    return fused(step_by_step, target, out_dtype, fast_accum)(x, w, bias, fusion)


def batched_linear(
    x: ArrayLike,
    w: ArrayLike | QArray,
    *,
    out_dtype: DTypeLike | None = None,
    out_format: str | Format | None = None,
    backend: str | None = None,
) -> Operand:
    """Multiplies each of an input's G parts by a weight of its own: `y[..., g, :] = x[..., g, :] @ w[g].T`.

    The sum is in f32, and is rounded once.

    Args:
        x: `[..., G, D]`.
        w: `[G, R, D]`, floating point or a `QArray`.
        out_dtype: f32, f16 or bf16; by default x's type.
        out_format: Quantizes the rounded result, for the next product.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        `[..., G, R]`, or with an `out_format`, a `QArray` of `[..., G * R]`.

    Example:
        ```python
        w = jaxq.quantize(jnp.ones((2, 8, 32)), "mxfp8")
        y = jaxq.batched_linear(jnp.ones((4, 2, 32)), w)  # [4, 2, 8]
        ```
    """
    x = arguments.array("x", x, min_ndim=2)
    w = arguments.operand("w", w)
    if w.ndim != 3 or (w.shape[0], w.shape[2]) != x.shape[-2:]:
        raise ValueError(f"x has shape {x.shape} and w {w.shape}, but they must be [..., G, D] and [G, R, D]")
    out_dtype = arguments.out_dtype_for(out_dtype, x)
    out_format = None if out_format is None else get_format(out_format)
    if out_format and (objection := out_format.cannot_pack(w.shape[0] * w.shape[1])):
        raise ValueError(f"w has shape {w.shape}, but {objection.replace('the last axis', 'G * R')}")
    return _batched_linear(target_for("batched_linear", backend, x, w), out_dtype, out_format, x, w)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _batched_linear(
    target: Target, out_dtype: np.dtype, out_format: Format | None, x: jax.Array, w: Operand
) -> Operand:
    y = linear_on(target, None, out_dtype, False, x, w, None, None)
    if out_format is None:
        return y
    rows = y.reshape(*y.shape[:-2], w.shape[0] * w.shape[1])
    return quantize_on(target.beside_a_product("quantize"), out_format, None, rows, None, None)


def grouped_linear(
    x: ArrayLike | QArray,
    w: ArrayLike | QArray,
    group_sizes: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    act_format: str | Format | None = None,
    out_dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Multiplies each group of rows by its own expert's weight: `x[i] @ w[e].T + bias[e]` for row i of expert e.

    Args:
        x: `[M, K]`, sorted by expert; floating point, or a `QArray` whose blocks are of one row.
        w: `[E, N, K]`, floating point or a `QArray`.
        group_sizes: Integers `[E]` that add up to M or less. If they are traced, that cannot be checked: a negative
            size then counts as zero, and groups are cut off at M.
        bias: `[E, N]`.
        act_format: Quantizes x on the way in, to "fp8_1x128", "mxfp8" or "mxfp4". The gradient passes straight through.
        out_dtype: f32, f16 or bf16. By default x's type, or bf16 if x is a `QArray`.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        `[M, N]`, with zeros for the rows past the last group.

    Example:
        ```python
        w = jaxq.quantize(jnp.ones((2, 8, 32)), "mxfp8")
        y = jaxq.grouped_linear(jnp.ones((5, 32)), w, jnp.array([3, 2]))  # [5, 8]
        ```
    """
    x, w = arguments.operand("x", x), arguments.operand("w", w)
    sizes = checked_groups(x, w, group_sizes)
    bias = arguments.bias_for(bias, w)
    if isinstance(x, QArray) and (act_format is not None or x.format.block[0] not in (1, None)):
        raise ValueError(f"x is quantized to {x.format.name}; its blocks must be of one row, and act_format left out")
    if act_format is not None:
        act_format = arguments.row_local("act_format", get_format(act_format))
        x = arguments.quantizable(x, act_format)
    out_dtype = arguments.out_dtype_for(out_dtype, x)
    return _grouped_linear(target_for("grouped_linear", backend, x, w), act_format, out_dtype, x, w, bias, sizes)


def checked_groups(x: Operand, w: Operand, group_sizes: ArrayLike) -> jax.Array:
    if x.ndim != 2 or w.ndim != 3 or w.shape[2] != x.shape[1] or not w.shape[0]:
        raise ValueError(
            f"x has shape {x.shape} and w {w.shape}, but they must be [M, K] and [E, N, K], with E above 0"
        )
    sizes = arguments.integers("group_sizes", group_sizes, 0, x.shape[0])
    arguments.shaped("group_sizes", sizes, w.shape[:1], "one for each expert")
    if arguments.is_visible(group_sizes) and (total := np.asarray(group_sizes).sum()) > x.shape[0]:
        raise ValueError(f"group_sizes add up to {total}, but x has only {x.shape[0]} rows")
    return sizes


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _grouped_linear(
    target: Target,
    act_format: Format | None,
    out_dtype: np.dtype,
    x: Operand,
    w: Operand,
    bias: jax.Array | None,
    sizes: jax.Array,
) -> jax.Array:
    groups, ends = Groups.of(sizes, x.shape[0]), ends_of(sizes, x.shape[0])
    y = linear_on(target, act_format, out_dtype, False, x, w, bias, None, groups, ends)
    end = ends[-1]
    cleared = reference.clear_rows(y, end)
    if is_on_a_mesh(y) or y.size < 2**20:  # A kernel would save too little on so few values.
        return cleared
    in_place = target.beside_a_product("clear_rows").run(reference.clear_rows, lax.stop_gradient(y), end)
    return straight_through(in_place, cleared)
