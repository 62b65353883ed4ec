"""The two passes of experts' projections, and of a whole layer of them, on one device."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxq.formats.minifloat import widen
from jaxq.formats.typing import PyTree
from jaxq.ops.experts.reference import combine
from jaxq.ops.experts.variants import ExpertVariant
from jaxq.ops.matmul.ragged.reference import in_blocks, unchanged
from jaxq.ops.matmul.ragged.rows import Rows, take
from jaxq.training.experts import steps
from jaxq.training.experts.rounding import Emulated, InBf16, Rounded, Use
from jaxq.training.gradient import refuse_tangents
from jaxq.training.saved import SAVED_NAMES

_GRADIENT = Use(by_row=True, by_column=True, is_gradient=True)


class Projection(NamedTuple):
    """[E, N, K], and None or [E, N]."""

    w: jax.Array
    bias: jax.Array | None


class Kept(NamedTuple):
    """What projections that share an input keep for the backward pass. `like` is empty, and has their types."""

    x: PyTree
    ws: Sequence[PyTree]
    like: Sequence[Projection]


def _differentiable(
    forward: Callable[..., PyTree], backward: Callable[..., PyTree], static: int
) -> Callable[..., PyTree]:
    """The first arguments of both passes are static."""
    function = jax.custom_vjp(lambda *args: forward(*args, keeps=False)[0], nondiff_argnums=tuple(range(static)))
    function.defvjp(
        lambda *args: forward(*args[:static], *refuse_tangents(args[static:]), keeps=True),
        lambda *args: backward(*args[:-1], refuse_tangents(args[-1])),
    )
    return function


def _linear_forward(
    rounding: InBf16, x: jax.Array, projection: Projection, rows: Rows, *, keeps: bool
) -> tuple[jax.Array, PyTree]:
    (y,), kept = _project(rounding, _of_tokens(rounding, x, Use(True, keeps), rows), [projection], rows, keeps)
    return take(y, rows.positions[:, 0]), (kept, rows)


def _linear_backward(rounding: InBf16, saved: tuple[Kept, Rows], g: jax.Array) -> PyTree:
    kept, rows = saved
    of_bias = None if kept.like[0].bias is None else in_blocks(widen(take(g, rows.tokens))).sum(1)
    dx, (gradient,) = _pull_back(rounding, kept, [_of_tokens(rounding, g, _GRADIENT, rows)], [of_bias], rows)
    return take(dx, rows.positions[:, 0]), gradient, None


def _moe_forward(
    rounding: InBf16,
    variant: ExpertVariant,
    x: jax.Array,
    projections: Sequence[Projection],
    weights: jax.Array,
    rows: Rows,
    *,
    keeps: bool,
) -> tuple[jax.Array, PyTree]:
    factors = take(weights.reshape(-1, 1), rows.slots)
    gate_up, first = _project(rounding, _of_tokens(rounding, x, Use(True, keeps), rows), projections[:2], rows, keeps)
    hidden = _activated(rounding, variant, gate_up, factors, rows, keeps)
    (parts,), second = _project(rounding, hidden, projections[2:], rows, keeps)
    y = _combined(rounding, parts, None if variant.weighs_hidden else weights, rows)
    return y, (first, gate_up, second, projections[2].bias, factors, rows)


def _moe_backward(rounding: InBf16, variant: ExpertVariant, saved: PyTree, g: jax.Array) -> PyTree:
    """The routing weights always count as part of the activation here, so that `down`'s result need not be kept."""
    first, gate_up, second, bias, factors, rows = saved
    of_bias, through_bias = None, jnp.float32(0)
    if bias is not None:
        blocks = in_blocks(widen(take(g, rows.tokens)))
        of_bias = (blocks if variant.weighs_hidden else blocks * in_blocks(factors)).sum(1)
        if not variant.weighs_hidden:
            through_bias = (blocks * widen(bias)[rows.owners, None]).sum(2, keepdims=True)
    if isinstance(rounding, Emulated) and not variant.weighs_hidden:
        second = second._replace(x=widen(rounding.widened(second.x)) * factors)
    d_hidden, of_down = _pull_back(rounding, second, [_of_tokens(rounding, g, _GRADIENT, rows)], [of_bias], rows)

    step = functools.partial(steps.activation_gradient, variant=variant, has_biases=bias is not None)
    gs, (d_factors,), of_biases = rounding.rounded(step, [*gate_up, d_hidden, factors], [_GRADIENT] * 2, rows)
    dx, of_gate_up = _pull_back(rounding, first, gs, [each[:, 0] for each in of_biases] or [None] * 2, rows)
    d_weights = take((d_factors.sum(2, keepdims=True) + through_bias).ravel(), rows.positions)
    return _combined(rounding, dx, None, rows), [*of_gate_up, *of_down], d_weights, None


grouped_linear = _differentiable(_linear_forward, _linear_backward, static=1)
moe = _differentiable(_moe_forward, _moe_backward, static=2)


def _of_tokens(rounding: InBf16, x: jax.Array, use: Use, rows: Rows) -> Rounded:
    return rounding.rounded(unchanged, [x], [use], rows, gathers=True).matrices[0]


def _activated(
    rounding: InBf16, variant: ExpertVariant, gate_up: Sequence[jax.Array], factors: jax.Array, rows: Rows, keeps: bool
) -> Rounded:
    """The gradient of `down` needs it weighted. An emulation weighs the values that it has rounded, and so later."""
    uses = {variant.weighs_hidden: Use(True, keeps)}
    if keeps and not variant.weighs_hidden and not isinstance(rounding, Emulated):
        uses = {False: Use(True, False), True: Use(False, True)}
    step = functools.partial(steps.activation, variant=variant, weighs=tuple(uses))
    made = rounding.rounded(step, [*gate_up, factors], list(uses.values()), rows).matrices
    return Rounded(made[0].by_row, made[-1].by_column)


def _project(
    rounding: InBf16, x: Rounded, projections: Sequence[Projection], rows: Rows, keeps: bool
) -> tuple[list[jax.Array], Kept]:
    ws = rounding.weights([each.w for each in projections], are_kept=keeps)
    ys = [rounding.forward(x.by_row, w.by_row, each.bias, rows) for w, each in zip(ws, projections, strict=True)]
    kept_x, kept_ws = map(checkpoint_name, (x.by_column, [w.by_column for w in ws]), SAVED_NAMES)
    return ys, Kept(kept_x, kept_ws, jax.tree.map(lambda each: each[:0], list(projections)))


def _pull_back(
    rounding: InBf16, kept: Kept, gs: Sequence[Rounded], block_sums: Sequence[jax.Array | None], rows: Rows
) -> tuple[jax.Array, list[Projection]]:
    """The gradients of the input's rows and of each projection. One with a bias needs the sum of each block of g."""
    gradients = [
        Projection(
            rounding.weight_gradient(g.by_column, kept.x, rows, like.w.dtype),
            None if like.bias is None or sums is None else rows.sum_by_expert(sums).astype(like.bias.dtype),
        )
        for g, sums, like in zip(gs, block_sums, kept.like, strict=True)
    ]
    return rounding.input_gradient([g.by_row for g in gs], kept.ws, rows), gradients


def _combined(rounding: InBf16, parts: jax.Array, weights: jax.Array | None, rows: Rows) -> jax.Array:
    target = rounding.target.beside_a_product()
    return target.run(combine, parts, rows.positions, None, weights, None, dtype=rounding.dtype)
