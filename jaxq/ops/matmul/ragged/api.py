"""Calls the kernels of `reference.py`, or else the best stand-in that a back end has."""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.dtypes import F32
from jaxq.formats.qarray import Operand
from jaxq.ops.matmul.ragged import reference
from jaxq.ops.matmul.ragged.reference import Formats, Prepared, Step
from jaxq.ops.matmul.ragged.rows import Rows
from jaxq.ops.matmul.reference import linear
from jaxq.ops.quantize.reference import Outers
from jaxq.runtime.dispatch import Target


def prepare(
    target: Target,
    step: Step,
    inputs: Sequence[jax.Array],
    forms: Sequence[Formats | np.dtype],
    rows: Rows | None = None,
    *,
    outers: Sequence[Outers] = (),
    gathers: bool = False,
) -> Prepared:
    """Of stacks or, with `rows`, of matrices that have them. If it `gathers`, the first input has the tokens."""
    index = used = None
    if rows is not None:
        index, used = reference.in_blocks(rows.tokens[:, None]) if gathers else None, rows.bounds[-1:]
        inputs = [*inputs[:gathers], *map(reference.in_blocks, inputs[gathers:])]
    target = _without_triton(target).beside_a_product()
    return target.run(reference.prepare, list(inputs), index, used, list(outers), step=step, forms=tuple(forms))


def by_expert(
    target: Target,
    xs: Sequence[Operand],
    ws: Sequence[Operand],
    bias: jax.Array | None,
    rows: Rows,
    dtype: np.dtype,
    *,
    is_transposed: bool = False,
) -> jax.Array:
    args, options = (list(xs), list(ws), bias, rows.bounds), {"out_dtype": dtype, "is_transposed": is_transposed}
    if target.backend == "xla" or target.backend_for(reference.by_expert, *args, **options) == "mosaic":  # type: ignore[arg-type]
        return target.run(reference.by_expert, *args, **options)  # type: ignore[arg-type]
    return by_any_expert(target, xs, jax.tree.map(jnp.matrix_transpose, ws) if is_transposed else ws, bias, rows, dtype)


def by_any_expert(
    target: Target, xs: Sequence[Operand], ws: Sequence[Operand], bias: jax.Array | None, rows: Rows, dtype: np.dtype
) -> jax.Array:
    """The same on the kernels of `jaxq.grouped_linear`, which take any format and run on more GPUs."""
    parts = (
        target.run(linear, x, w, own, rows.groups, out_dtype=dtype if len(xs) == 1 else F32, fast_accum=False)
        for x, w, own in zip(xs, ws, [bias, *[None] * len(xs)], strict=False)
    )
    return functools.reduce(operator.add, parts).astype(dtype)


def weight_gradient(target: Target, g: Operand, x: Operand, rows: Rows, dtype: np.dtype) -> jax.Array:
    return _without_triton(target).run(reference.weight_gradient, g, x, rows.bounds, out_dtype=dtype)


def _without_triton(target: Target) -> Target:
    """For a step that has no kernel in it."""
    return dataclasses.replace(target, backend="xla") if target.backend == "triton" else target
