"""The three products, and the pass that prepares their operands. `bounds` are those of `Rows`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.formats.minifloat import widen
from jaxq.formats.primitives import PORTABLE, Primitives
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.typing import PyTree
from jaxq.ops.matmul.ragged.rows import BLOCK, owners_of, owners_to_scatter, take
from jaxq.ops.matmul.reference import decode, dot, epilogue_in_xla
from jaxq.ops.quantize.reference import Outers, cast

Formats = tuple[Format | None, Format | None]  # Of a matrix and of its transpose, or None for one that is not needed.


class Prepared(NamedTuple):
    """What a step makes of one block of rows, or of all of them.

    Attributes:
        matrices: In the inputs' shape. After `prepare`, one that was cast is a pair: its parts, and its transpose's.
        of_rows: Sums or maxima, f32 [rows, 1]. A kernel leaves one for each tile across, for its caller to join.
        of_columns: Likewise, f32 [1, width].
    """

    matrices: Sequence[PyTree]
    of_rows: Sequence[PyTree] = ()
    of_columns: Sequence[PyTree] = ()


Step = Callable[..., Prepared]  # Of `Primitives` and some matrices. It works value by value, but for its reductions.


def unchanged(_primitives: Primitives, x: jax.Array) -> Prepared:
    return Prepared([x])


def prepare(
    inputs: Sequence[jax.Array],
    index: jax.Array | None,
    used: jax.Array | None,
    outers: Sequence[Outers] = (),
    *,
    step: Step,
    forms: Sequence[Formats | np.dtype],
) -> Prepared:
    """Gathers, applies a step, and casts each matrix to its form, all in one pass. Every result is a stack.

    Args:
        inputs: Each [stack, rows, width], or [stack, rows, 1].
        index: With int32 [stack, rows, 1], the first input is [T, width], and this has its rows; -1 gives zeros.
        used: int32 [1]. Kernels leave the stack unwritten from there on.
        outers: Any scales that are given, for each matrix: [stack, rows, 1] and, for its transpose, [stack, width, 1].
        step: For each member of the stack.
        forms: For each of the step's matrices: two FP8 formats in blocks, or a wide type.
    """
    del used
    if index is not None:
        inputs = [take(inputs[0], index[..., 0]), *inputs[1:]]
    return lax.optimization_barrier(jax.vmap(functools.partial(prepare_tile, PORTABLE, step, forms))(inputs, outers))


def prepare_tile(
    primitives: Primitives,
    step: Step,
    forms: Sequence[Formats | np.dtype],
    inputs: Sequence[jax.Array],
    outers: Sequence[Outers],
    *,
    reuses_codes: bool = True,
) -> Prepared:
    def in_form(x: jax.Array, form: Formats | np.dtype, outer: Outers) -> PyTree:
        if not isinstance(form, tuple):
            return x.astype(form)
        first, second = (
            None if each is None else jnp.broadcast_to(each, (len(each), -(-length // BLOCK)))
            for each, length in zip(outer, x.shape[::-1], strict=True)
        )
        made = cast(x, (first, second), formats=form, measures=False, primitives=primitives, reuses_codes=reuses_codes)
        return made[:2]

    made = step(primitives, *inputs)
    if step is not unchanged:  # Its values are approximate anyway, so a scale's reciprocal will do.
        primitives = dataclasses.replace(primitives, divide=jnp.divide, divide_by_scale=_by_reciprocal)
    return made._replace(matrices=list(map(in_form, made.matrices, forms, outers or [(None, None)] * len(forms))))


def _by_reciprocal(x: jax.Array, scale: jax.Array, *, bounded: bool) -> jax.Array:
    del bounded
    return x * (1 / scale)


def by_expert(
    xs: Sequence[Operand],
    ws: Sequence[Operand],
    bias: jax.Array | None,
    bounds: jax.Array,
    *,
    out_dtype: np.dtype,
    is_transposed: bool = False,
) -> jax.Array:
    """The sum of `x @ w[e].T` over pairs of [rows, K] and [E, N, K], plus `bias[e]`, where e is a row's expert.

    Operands are all bf16, or all FP8. Then x has blocks of 1x128, and w has 128x128 or else a scale for each row, which
    must be the same in every pair. If `is_transposed`, each w is [E, K, N], in bf16.
    """

    def of_block(own: tuple[jax.Array, list[Operand]]) -> jax.Array:
        expert, blocks = own
        matrices, own_bias = jax.tree.map(lambda leaf: leaf[expert], (list(ws), bias))
        parts = (dot(_wide(x), _wide(w.T if is_transposed else w)) for x, w in zip(blocks, matrices, strict=True))
        sums = functools.reduce(jnp.add, parts)
        return epilogue_in_xla(sums, jnp.float32(1), None if bias is None else widen(own_bias)[None], out_dtype)

    blocks = jax.tree.map(in_blocks, list(xs))
    return lax.collapse(lax.map(of_block, (owners_of(bounds, blocks[0].shape[0]), blocks)), 0, 2)


def weight_gradient(g: Operand, x: Operand, bounds: jax.Array, *, out_dtype: np.dtype) -> jax.Array:
    """[E, N, K]: `g.T @ x` over each expert's own rows.

    In bf16 they are [rows, N] and [rows, K]. In FP8 each block is transposed: [blocks, N, 128] in blocks of 1x128, and
    [blocks, K, 128] in blocks of 128x128, or with a scale for each row that all of an expert's blocks repeat.
    """
    g, x = (each if isinstance(each, QArray) else in_blocks(each).mT for each in (g, x))
    owners, experts = owners_to_scatter(bounds, g.shape[0]), len(bounds) - 1

    def add_block(sums: jax.Array, own: tuple[jax.Array, Operand, Operand]) -> tuple[jax.Array, None]:
        return sums.at[own[0]].add(dot(_wide(own[1]), _wide(own[2])), mode="drop"), None

    zeros = jnp.zeros_like(jax.tree.leaves(g)[0], F32, (experts, g.shape[1], x.shape[1]))
    return lax.scan(add_block, zeros, (owners, g, x))[0].astype(out_dtype)


def in_blocks(rows: jax.Array) -> jax.Array:
    return rows.reshape(len(rows) // BLOCK, BLOCK, *rows.shape[1:])


def _wide(operand: Operand) -> jax.Array:
    return decode(operand) if isinstance(operand, QArray) else widen(operand)
