"""The three products of experts' projections that share an input."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.dtypes import F32
from jaxq.formats.qarray import Operand
from jaxq.formats.typing import PyTree
from jaxq.ops.matmul import reference as matmul
from jaxq.ops.matmul.reference import RAGGED_BLOCK
from jaxq.training.experts.rounding import InBf16
from jaxq.training.experts.rows import Rows


class Projection(NamedTuple):
    """[E, N, K], and None or [E, N]."""

    w: jax.Array
    bias: jax.Array | None


def project(rounding: InBf16, x: jax.Array, projections: Sequence[Projection], rows: Rows) -> list[jax.Array]:
    """Each one's result in x's type. Padding must be zero in x, and is in the results."""
    dtypes = tuple((each.w.dtype, None if each.bias is None else each.bias.dtype) for each in projections)
    return _project(rounding, dtypes, x, list(projections), rows)


Dtypes = Sequence[tuple[np.dtype, np.dtype | None]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _project(
    rounding: InBf16, dtypes: Dtypes, x: jax.Array, projections: Sequence[Projection], rows: Rows
) -> list[jax.Array]:
    return _forward(rounding, dtypes, x, projections, rows)[0]


def _forward(
    rounding: InBf16, _dtypes: Dtypes, x: jax.Array, projections: Sequence[Projection], rows: Rows
) -> tuple[list[jax.Array], PyTree]:
    (rounded_x, saved_x), weights = rounding.input(x, rows), [rounding.weight(each.w) for each in projections]
    results = [
        _product(rounding, rounded_x, w, each.bias, rows, x.dtype)
        for (w, _), each in zip(weights, projections, strict=True)
    ]
    return results, (saved_x, [saved for _, saved in weights], rows)


def _backward(rounding: InBf16, dtypes: Dtypes, saved: PyTree, gs: Sequence[jax.Array]) -> PyTree:
    (x, weights, rows), parts, gradients = saved, [], []
    for g, w, (w_dtype, bias_dtype) in zip(map(rows.without_padding, gs), weights, dtypes, strict=True):
        for_x, for_w = rounding.gradient(g, rows)
        parts.append(_product(rounding, for_x, rounding.transposed_weight(w), None, rows, g.dtype).astype(F32))
        dbias = None if bias_dtype is None else _sum_by_expert(g, rows).astype(bias_dtype)
        gradients.append(Projection(rounding.weight_gradient(for_w, x, rows).astype(w_dtype), dbias))
    return functools.reduce(operator.add, parts).astype(gs[0].dtype), gradients, None


_project.defvjp(_forward, _backward)


def _product(
    rounding: InBf16, x: Operand, w: Operand, bias: jax.Array | None, rows: Rows, dtype: np.dtype
) -> jax.Array:
    return rows.without_padding(
        rounding.target.run(matmul.linear, x, w, bias, rows.groups, out_dtype=dtype, fast_accum=False)
    )


def _sum_by_expert(g: jax.Array, rows: Rows) -> jax.Array:
    """A scatter would add in no fixed order, and a product with zeros and ones would spread one expert's NaN."""
    of_blocks = g.astype(F32).reshape(-1, RAGGED_BLOCK, g.shape[1]).sum(1)
    is_own = rows.expert_of_blocks[None] == jnp.arange(len(rows.bounds) - 1, dtype=jnp.int32)[:, None]
    return jnp.where(is_own[..., None], of_blocks[None], 0).sum(1)
