"""A linear layer that trains in a recipe."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np
import torch
from torch import Tensor, nn

import jaxq
from torch_bridge.nn import offloading
from torch_bridge.nn.bits import KeepsBits
from torch_bridge.nn.linear import is_conv1d
from torch_bridge.runtime.qtensor import QTensor
from torch_bridge.runtime.typing import AutogradContext, PyTree
from torch_bridge.runtime.wrapper import define_op

Recipe = jaxq.training.Recipe


class Training(KeepsBits):
    """All of a `TrainingLinear` but its base class."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    scaling: Tensor | None

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, recipe: Recipe, is_transposed: bool) -> None:
        nn.Module.__init__(self)  # The base class would make parameters of its own.
        self.weight, self.bias, self.recipe, self.is_transposed = weight, bias, recipe, is_transposed
        self.out_features, self.in_features = self.matrix().shape
        state = weight.new_zeros((3, 1 + recipe.history), dtype=torch.int32)
        self.register_buffer("scaling", state if recipe.history else None)
        self.register_load_state_dict_pre_hook(_start_a_missing_history)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return _Linear.apply(x, self.matrix(), self.bias, self.scaling, self.recipe, torch.is_grad_enabled())

    def matrix(self) -> Tensor:
        """The weight as [out, in]."""
        return self.weight.T if self.is_transposed else self.weight

    def quantized_weight(self) -> QTensor:
        """What the next call multiplies by."""
        return _quantized_weight(self.matrix(), self.scaling, self.recipe)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, {self.recipe.weight.name}"

    def reset_parameters(self) -> None:
        """As `nn.Linear` does, and the history starts anew."""
        nn.init.kaiming_uniform_(self.matrix(), a=math.sqrt(5))
        if self.bias is not None:
            nn.init.uniform_(self.bias, -(self.in_features**-0.5), self.in_features**-0.5)
        if self.scaling is not None:
            self.scaling.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        had_no_history = self.scaling is not None and self.scaling.is_meta
        super()._apply(fn, recurse)
        if had_no_history and self.scaling is not None:  # `to_empty` leaves garbage.
            self.scaling.zero_()
        return self


class TrainingLinear(Training, nn.Linear, metaclass=abc.ABCMeta):  # type: ignore[misc]
    """Stands in for an `nn.Linear` or a transformers `Conv1D`, whose parameters it takes over.

    Under autocast the input is cast, and the weight is rounded from its own type.

    Attributes:
        scaling: None, or for a recipe with a history, its state. It is viewed as integers, so that `half()` spares it.
    """


def training_linear(layer: nn.Module, recipe: Recipe) -> Training:
    kind: type[Training] = TrainingLinear
    is_transposed = is_conv1d(layer) or (isinstance(layer, Training) and layer.is_transposed)
    if is_transposed:
        from torch_bridge.nn.conv1d import TrainingConv1D  # It needs transformers.

        kind = TrainingConv1D
    parameters = dict(layer.named_parameters(recurse=False))
    replacement = kind(parameters["weight"], parameters.get("bias"), recipe, is_transposed)
    if replacement.scaling is not None and (device := offloading.execution_device(layer)) is not None:
        replacement.scaling = torch.zeros_like(replacement.scaling, device=device)
    return replacement


def advance(model: nn.Module) -> None:
    """Ends a step of delayed scaling. With any other recipe it does nothing.

    Given a `DistributedDataParallel`, on every rank, it first shares their amaxes, in one all-reduce.
    """
    states = [each.scaling for each in model.modules() if isinstance(each, TrainingLinear) and each.scaling is not None]
    groups = [each.process_group for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel)]
    if states and groups:
        amaxes = torch.cat([state.flatten() for state in states])  # As bits, which are in the order of their values.
        torch.distributed.all_reduce(amaxes, torch.distributed.ReduceOp.MAX, groups[0])
        for state, shared in zip(states, amaxes.split([each.numel() for each in states]), strict=True):
            state.copy_(shared.view_as(state))
    for state in states:
        state.copy_(advanced(state))


def _start_a_missing_history(layer: Training, state: dict[str, Tensor], prefix: str, *_others: object) -> None:
    """So that a checkpoint from before the conversion loads."""
    if layer.scaling is not None and f"{prefix}weight" in state:
        state.setdefault(f"{prefix}scaling", torch.zeros_like(layer.scaling, device=state[f"{prefix}weight"].device))


class _Linear(torch.autograd.Function):
    """Not `wrap`'s gradient, which would save the unrounded input and round it again."""

    @staticmethod
    def forward(
        ctx: AutogradContext,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        state: Tensor | None,
        recipe: Recipe,
        is_recorded: bool,
    ) -> Tensor:
        wants = is_recorded and ctx.needs_input_grad[0], is_recorded and ctx.needs_input_grad[1]
        y, saved_x, saved_w, amaxes, scales = _forward(x, w, bias, state, recipe, wants)
        ctx.save_for_backward(*saved_x, *saved_w, amaxes, scales)
        ctx.state, ctx.recipe, ctx.w_dtype = state, recipe, w.dtype
        ctx.bias_dtype = bias.dtype if bias is not None and ctx.needs_input_grad[2] else None
        return y

    @staticmethod
    def backward(ctx: AutogradContext, g: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            raise RuntimeError("a TrainingLinear has no second derivative; leave create_graph out, or skip the layer")
        seed = torch.randint(2**31 - 1, (), dtype=torch.int32, device=g.device) if ctx.recipe.stochastic else None
        dx, dw, dbias, state = _backward(g, ctx.saved_tensors, ctx.state, seed, ctx.recipe, ctx.w_dtype, ctx.bias_dtype)
        if state is not None:
            ctx.state.copy_(state)
        return dx, dw, dbias, None, None, None


def _scales(state: jax.Array | None, recipe: Recipe) -> jax.Array | None:
    return None if state is None else jaxq.training.scales_of(state.view("float32"), recipe)


def _forward_in_jax(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    state: jax.Array | None,
    recipe: Recipe,
    wants: tuple[bool, bool],
) -> tuple[PyTree, ...]:
    scales = _scales(state, recipe)
    y, saved = jaxq.training.forward(x, w, bias, recipe=recipe, scales=scales, wants=wants)
    return y, saved.x or (None,) * 3, saved.w or (None,) * 3, saved.amaxes, scales


def _backward_in_jax(
    g: jax.Array,
    tensors: Sequence[jax.Array | None],
    state: jax.Array | None,
    seed: jax.Array | None,
    recipe: Recipe,
    w_dtype: np.dtype,
    bias_dtype: np.dtype | None,
) -> tuple[jax.Array | None, ...]:
    x, w = (None if parts[0] is None else parts for parts in (tensors[:3], tensors[3:6]))
    saved, key = jaxq.training.Saved(x, w, tensors[6]), None if seed is None else jax.random.key(seed)
    dx, dw, dbias, amaxes = jaxq.training.backward(saved, g, recipe=recipe, w_dtype=w_dtype, scales=tensors[7], key=key)
    state = (
        None if state is None or amaxes is None else jaxq.training.recorded(state.view("float32"), amaxes).view("int32")
    )
    return dx, dw, None if bias_dtype is None else dbias.astype(bias_dtype), state


_forward = define_op("training.forward", _forward_in_jax, differentiable=False)
_backward = define_op("training.backward", _backward_in_jax, differentiable=False)
advanced = define_op(
    "training.advanced", lambda state: jaxq.training.advanced(state.view("float32")).view("int32"), differentiable=False
)
_quantized_weight = define_op(
    "training.quantized_weight",
    lambda w, state, recipe: jaxq.training.quantized_weight(w, recipe, scales=_scales(state, recipe)),
    differentiable=False,
)
