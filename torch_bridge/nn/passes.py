"""A training layer's two passes, as one autograd function."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

import jaxq
from jaxq.runtime import padding
from torch_bridge.nn import gathering
from torch_bridge.runtime import plans
from torch_bridge.runtime.typing import AutogradContext, PyTree
from torch_bridge.runtime.wrapper import define_op

Recipe = jaxq.training.Recipe
Parts = Sequence[jax.Array | None]


class Saving(NamedTuple):
    """How the operands are saved for the backward pass. By default they are rounded, and laid out for its products.

    Attributes:
        is_recorded: Whether there may be a backward pass.
        x_by_rows: Gives the rounded x the leading axes of x, so that both passes can be padded. That costs transposes.
        w_as_it_is: FSDP frees a weight and gathers it again, while a rounded copy would stay whole on every rank.
    """

    is_recorded: bool
    x_by_rows: bool
    w_as_it_is: bool


def rows_vary(x: Tensor, out_features: int, recipe: Recipe) -> bool:
    """Until a warm-up, the answer for a number of rows stays the same, as activation checkpointing needs."""
    if plans.has_warmed_up:
        return True
    if torch.compiler.is_compiling():
        return not all([has_static_value(size) for size in x.shape[:-1]])  # noqa: C419, for TorchDynamo.
    return not plans.exact_rows((x.shape[-1:], out_features, recipe)).admits(math.prod(x.shape[:-1]))


class Linear(torch.autograd.Function):
    """Not `wrap`'s gradient, which would always save the unrounded operands."""

    @staticmethod
    def forward(
        ctx: AutogradContext,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        state: Tensor | None,
        recipe: Recipe,
        saving: Saving,
    ) -> Tensor:
        wants_dx, wants_dw = (saving.is_recorded and each for each in ctx.needs_input_grad[:2])
        parts, wants = gathering.parts_of(w), (wants_dx and not saving.w_as_it_is, wants_dw)
        ctx.is_padded = saving.x_by_rows or not wants_dw
        forward = _padded_forward if ctx.is_padded else _forward
        y, x_rows, rounded_x, rounded_w, amaxes, scales = forward(x, *parts, bias, state, recipe, wants)
        whole_w = parts if wants_dx and saving.w_as_it_is else (None, None)
        ctx.save_for_backward(*x_rows, *rounded_x, *rounded_w, amaxes, scales, *whole_w)
        ctx.state, ctx.recipe, ctx.w_dtype = state, recipe, w.dtype
        ctx.bias_dtype = bias.dtype if bias is not None and ctx.needs_input_grad[2] else None
        return y

    @staticmethod
    def backward(ctx: AutogradContext, g: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            raise RuntimeError("a TrainingLinear has no second derivative; leave create_graph out, or skip the layer")
        seed = torch.randint(2**31 - 1, (), dtype=torch.int32, device=g.device) if ctx.recipe.stochastic else None
        backward, saved = _padded_backward if ctx.is_padded else _backward, ctx.saved_tensors
        options = ctx.recipe, ctx.w_dtype, ctx.bias_dtype
        dx, dw, dbias, state = backward(g, saved[:2], saved[2:], ctx.state, seed, *options)
        if state is not None:
            ctx.state.copy_(state)
        return dx, dw, dbias, None, None, None


def _forward_in_jax(
    x: jax.Array,
    w: jax.Array,
    measures: jax.Array | None,
    bias: jax.Array | None,
    state: jax.Array | None,
    recipe: Recipe,
    wants: tuple[bool, bool],
    by_rows: bool = False,
) -> tuple[PyTree, ...]:
    scales, weight = gathering.scales_of(state, recipe), gathering.from_parts(w, measures, recipe)
    y, saved = jaxq.training.forward(x, weight, bias, recipe=recipe, scales=scales, wants=wants)
    amaxes = saved.amaxes if saved.amaxes is None or measures is None else saved.amaxes.at[1].set(measures[1])
    x_rows, rounded_x = _by_rows(saved.x, x.shape[:-1], recipe) if by_rows and saved.x else ((None, None), saved.x)
    return y, x_rows, rounded_x or (None,) * 3, saved.w or (None,) * 3, amaxes, scales


def _backward_in_jax(
    g: jax.Array,
    x_rows: Parts,
    tensors: Parts,
    state: jax.Array | None,
    seed: jax.Array | None,
    recipe: Recipe,
    w_dtype: np.dtype,
    bias_dtype: np.dtype | None,
) -> tuple[jax.Array | None, ...]:
    x, w = (None if parts[0] is None else parts for parts in (tensors[:3], tensors[3:6]))
    amaxes, scales, whole_w, measures = tensors[6:]
    extent = padding.take()
    if x_rows[0] is not None:
        x = _from_rows(jax.tree.map(lambda part: padding.cleared(part, extent), x_rows), tensors[:3], recipe)
    if whole_w is not None:
        w = jaxq.training.saved_weight(gathering.from_parts(whole_w, measures, recipe), recipe, scales=scales)
    saved, key = jaxq.training.Saved(x, w, amaxes), None if seed is None else jax.random.key(seed)
    with padding.offering(extent):
        dx, dw, dbias, amaxes = jaxq.training.backward(saved, g, recipe=recipe, w_dtype=w_dtype, scales=scales, key=key)
    state = (
        None if state is None or amaxes is None else jaxq.training.recorded(state.view("float32"), amaxes).view("int32")
    )
    return dx, dw, None if bias_dtype is None else dbias.astype(bias_dtype), state


def _by_rows(x: Parts, leading: tuple[int, ...], recipe: Recipe) -> tuple[Parts, Parts]:
    """Splits a `Saved.x` into its codes and scales for each row, and the parts that have no rows."""
    codes, scales = (each.T if each is not None and recipe.on_fp8_cores else each for each in x[:2])
    assert codes is not None
    if scales is None or (height := _rows_per_scale(recipe)) is None:
        return (codes.reshape(*leading, codes.shape[1]), None), (None, *x[1:])
    scales = jnp.repeat(scales, height, 0)[: len(codes)]
    return tuple(each.reshape(*leading, each.shape[1]) for each in (codes, scales)), (None, None, x[2])


def _from_rows(rows: Parts, others: Parts, recipe: Recipe) -> Parts:
    def matrix(part: jax.Array, step: int | None) -> jax.Array:
        part = part.reshape(math.prod(part.shape[:-1]), part.shape[-1])[::step]
        return part.T if recipe.on_fp8_cores else part

    codes, scales = rows
    assert codes is not None
    return matrix(codes, 1), others[1] if scales is None else matrix(scales, _rows_per_scale(recipe)), others[2]


def _rows_per_scale(recipe: Recipe) -> int | None:
    """For the FP8 tensor cores x is saved transposed, in the weight's blocks."""
    if recipe.on_fp8_cores:
        return recipe.weight.block[1]
    return None if recipe.activation is None else recipe.activation.block[0]


_PADDED = {"differentiable": False, "flattens_rows": True, "takes_extent": True}
_forward = define_op("training.forward", _forward_in_jax, differentiable=False)
_backward = define_op("training.backward", _backward_in_jax, differentiable=False)
_padded_forward = define_op(
    "training.padded_forward",
    functools.partial(_forward_in_jax, by_rows=True),
    row_arguments=1,
    row_results=2,
    **_PADDED,
)
_padded_backward = define_op("training.padded_backward", _backward_in_jax, row_arguments=2, row_results=1, **_PADDED)
