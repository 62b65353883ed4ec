"""The two passes of a layer of experts in training, on the parameters as transformers holds them."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.nn import functional

import jaxq
from torch_bridge.nn import stacks
from torch_bridge.runtime import plans
from torch_bridge.runtime.typing import AutogradContext, PyTree
from torch_bridge.runtime.wrapper import define_op

_warm: set[Hashable] = set()


class Kind(NamedTuple):
    """What is static of a layer."""

    recipe: jaxq.training.Recipe
    variant: jaxq.ExpertVariant
    stacking: jaxq.plan.Stacking


def moe(
    x: Tensor, ids: Tensor, weights: Tensor, parameters: Sequence[Tensor | None], kind: Kind, *, may_save: bool
) -> Tensor:
    """Of [T, H] and twice [T, k]. The parameters are the two stacks, and their biases.

    Unless it `may_save` rounded operands, the backward pass makes them again.
    """
    inputs = x, ids + 1, weights  # So that a row of zeros, which is what pads a bucket, has no expert.
    is_recorded = torch.is_grad_enabled() and True in [t.requires_grad for t in (*inputs, *parameters) if t is not None]
    is_compiling = torch.compiler.is_compiling()
    if not (is_recorded and may_save) or (is_compiling and not has_static_value(x.shape[0])):
        return _moe(*inputs, *parameters, kind)
    # What is saved has no axis of tokens, so the bridge could not pad the two passes alike.
    if is_compiling or not (rows := len(x)):
        return _Saving.apply(kind, *inputs, *parameters)
    exact = plans.exact_rows((x.shape[1], ids.shape[1], kind))
    if plans.warm_ups:
        exact.close()
        _warm_up(plans.warm_ups[-1].sizes, inputs, parameters, kind)
    if (size := exact.rows_to_compile(rows)) == rows:
        return _Saving.apply(kind, *inputs, *parameters)
    return _Saving.apply(kind, *(functional.pad(t, (0, 0, 0, size - rows)) for t in inputs), *parameters)[:rows]


def _warm_up(sizes: Sequence[int], inputs: Sequence[Tensor], parameters: Sequence[Tensor | None], kind: Kind) -> None:
    """Runs both passes in each bucket, on tokens that have no expert."""
    wants = tuple(t is not None and t.requires_grad for t in (*inputs, *parameters))
    types = [(t.shape[1:], t.dtype, t.device) for t in inputs] + [
        (t.shape, t.dtype) for t in parameters if t is not None
    ]
    for size in sizes:
        if (key := (kind, wants, size, *types)) not in _warm:
            tensors = *(t.new_zeros(size, t.shape[1]) for t in inputs), *parameters
            y, saved = _forward(tensors, kind)
            _backward(y, tensors, tuple(saved), kind, wants)
            _warm.add(key)


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, kind: Kind, *tensors: Tensor | None) -> Tensor:
        y, saved = _forward(tensors, kind)
        ctx.save_for_backward(*tensors, *saved)
        ctx.kind, ctx.count = kind, len(tensors)
        return y

    @staticmethod
    def backward(ctx: AutogradContext, g: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            raise RuntimeError("TrainingExperts have no second derivative; leave create_graph out, or skip the layer")
        tensors, wants = ctx.saved_tensors, tuple(ctx.needs_input_grad[1:])
        return None, *_backward(g, tensors[: ctx.count], tensors[ctx.count :], ctx.kind, wants)


def _members(stack: jax.Array, name: str, stacking: jaxq.plan.Stacking) -> list[jax.Array]:
    """`stacks.members_of`, apart."""
    rows = stack.mT if stacking.is_transposed and stack.ndim == 3 else stack
    if name == stacks.DOWN:
        return [rows]
    return [rows[:, 0::2], rows[:, 1::2]] if stacking.is_interleaved else jnp.split(rows, 2, 1)


def _moe_in_jax(
    x: jax.Array,
    ids_from_one: jax.Array,
    weights: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
    gate_up_bias: jax.Array | None,
    down_bias: jax.Array | None,
    kind: Kind,
) -> jax.Array:
    def projections(gate_up: jax.Array, down: jax.Array) -> PyTree:
        return *_members(gate_up, stacks.GATE_UP, kind.stacking), *_members(down, stacks.DOWN, kind.stacking)

    gate, up, down = projections(gate_up, down)
    biases = None if gate_up_bias is None or down_bias is None else projections(gate_up_bias, down_bias)
    options: PyTree = {"variant": kind.variant, "recipe": kind.recipe, "biases": biases}
    return jaxq.training.moe(x, gate, up, down, ids_from_one - 1, weights, **options)


def _forward_in_jax(arrays: PyTree, kind: Kind) -> tuple[jax.Array, list[jax.Array]]:
    y, pull_back = jax.vjp(functools.partial(_moe_in_jax, kind=kind), *arrays)
    return y, [each for each in jax.tree.leaves(pull_back) if _is_saved(each, arrays)]


def _backward_in_jax(
    g: jax.Array, arrays: PyTree, saved: Sequence[jax.Array], kind: Kind, wants: Sequence[bool]
) -> list[jax.Array | None]:
    """The forward pass is traced again for its structure alone. Nothing reads its values, so it does not run."""
    pull_back, remaining = jax.vjp(functools.partial(_moe_in_jax, kind=kind), *arrays)[1], iter(saved)
    gradients = jax.tree.map(lambda each: next(remaining) if _is_saved(each, arrays) else each, pull_back)(g)
    return [each if is_wanted else None for each, is_wanted in zip(gradients, wants, strict=True)]


def _is_saved(residual: PyTree, arguments: PyTree) -> bool:
    return isinstance(residual, jax.Array) and residual.size > 0 and not any(residual is each for each in arguments)


def _rounded_in_jax(stack: jax.Array, name: str, kind: Kind) -> jaxq.QArray:
    rounded = jax.vmap(functools.partial(jaxq.training.quantized_weight, recipe=kind.recipe))
    members = _members(stack, name, kind.stacking)
    return rounded(members[0]) if name == stacks.DOWN else jax.vmap(rounded)(jnp.stack(members, 1))


_moe = define_op("training.moe", _moe_in_jax, row_arguments=3, flattens_rows=True)
_forward = define_op("training.moe_forward", _forward_in_jax, differentiable=False, leaves_unwritten=True)
_backward = define_op("training.moe_backward", _backward_in_jax, differentiable=False)
rounded_stack = define_op("training.rounded_stack", _rounded_in_jax, differentiable=False)
