"""A transformers model's experts, trained in a recipe."""

import functools
from collections.abc import Callable
from typing import SupportsIndex

import jax
import torch
from torch import Tensor, nn

import jaxq
from torch_bridge.nn import expert_passes, fsdp, offloading, stacks
from torch_bridge.nn.packed_experts import PackedExperts
from torch_bridge.ops.arguments import refuse_out_of_range
from torch_bridge.ops.experts import Stacked
from torch_bridge.runtime import private
from torch_bridge.runtime.qtensor import QTensor
from torch_bridge.runtime.typing import PyTree

Recipe = jaxq.training.Recipe


class TrainingExperts(nn.Module):
    """What `train_model` makes of the module in which transformers stacks a layer's experts.

    The module keeps its class as a base, and all its parameters. Only its `forward` changes, to `jaxq.training.moe`.
    Under autocast the input is cast, and the weights are rounded from their own type.
    """

    _plain_class: type[nn.Module]
    _kind: expert_passes.Kind
    _top_k: int | None

    @property
    def recipe(self) -> Recipe:
        """How its products are rounded."""
        return self._kind.recipe

    @property
    def source(self) -> nn.Module:
        """The module that it was, on the meta device."""
        shell = stacks.emptied(self)
        shell.__class__ = self._plain_class
        return shell

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        """Takes tokens `[T, H]` with ids and weights `[T, k]`, or Llama 4's `[E * T, H]` alone, already weighted."""
        if top_k_index is None or top_k_weights is None:
            return stacks.of_every_token(self._moe, hidden_states, len(getattr(self, stacks.DOWN)), self._top_k)
        return self._moe(hidden_states, top_k_index, top_k_weights)

    def quantized_stack(self, name: str) -> QTensor:
        """Returns what the next call multiplies by: "gate_up_proj" as `[E, 2, I, H]`, or "down_proj" as `[E, H, I]`."""
        if fsdp.is_sharded(stack := self.get_parameter(name)):
            raise RuntimeError("the experts are sharded; call export(model) on every rank")
        return expert_passes.rounded_stack(stack, name, self._kind)

    def stacked(self, whole: Callable[[Tensor], Tensor] | None = None) -> Stacked:
        """Returns what `Experts.stacked` does, with the rounded weights. `whole` gathers a sharded parameter."""
        own, kind = (
            {name: whole(each) if whole else each for name, each in self.named_parameters(recurse=False)},
            self._kind,
        )
        gate_up, down = (expert_passes.rounded_stack(own[name], name, kind) for name in stacks.STACKS)
        gate_up_bias, down_bias = (
            stacks.members_of(own[name], name, kind.stacking).squeeze(1) if name in own else None
            for name in stacks.BIASES
        )
        return Stacked(gate_up, down, gate_up_bias, down_bias, None, kind.variant)

    def decoded(self) -> nn.Module:
        """Returns the module that it was, with the rounded weights."""
        return PackedExperts(self.source, self.stacked(), None, None).decoded()

    def extra_repr(self) -> str:
        return self.recipe.weight.name

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[PyTree, ...]:
        return unpickled, (self._plain_class,), self.__getstate__()

    def _moe(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        rows = x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x
        rows, ids, weights = (each.flatten(0, -2) for each in (rows, ids.int(), weights))
        refuse_out_of_range("ids", ids, -1, len(getattr(self, stacks.DOWN)))  # transformers' own mark for no expert.
        parameters = [getattr(self, name, None) for name in (*stacks.STACKS, *stacks.BIASES)]
        # FSDP frees the weights and gathers them again, while rounded copies would stay whole on every rank.
        y = expert_passes.moe(rows, ids, weights, parameters, self._kind, may_save=not private.is_under_fsdp(self))
        return (y if x.ndim == 2 else y.view(x.shape)).to(x.dtype)  # FSDP warns of a unit that returns a view.


def objection(module: nn.Module, recipe: Recipe) -> str | None:
    """Why a module of stacked experts cannot be trained in the recipe."""
    if stacks.variant_of(module) is None:
        return "their activation is no ExpertVariant's"
    if len({getattr(module, name, None) is None for name in stacks.BIASES}) > 1:
        return "only one of their projections has a bias"
    stacking, (_, *sides) = stacks.stacking_of(module), module.get_parameter(stacks.DOWN).shape
    return _refusal(recipe, *(sides[::-1] if stacking and stacking.is_transposed else sides))


def train_experts(module: nn.Module, recipe: Recipe, top_k: int | None) -> None:
    """In place, so that hooks and FSDP keep their hold on it."""
    variant, stacking = stacks.variant_of(module), stacks.stacking_of(module)
    assert variant
    assert stacking
    if not isinstance(module, TrainingExperts):
        fsdp.set_own_class(module, _training_class(fsdp.own_class(module)))
        offloading.rebind(module)
    vars(module).update(_kind=expert_passes.Kind(recipe, variant, stacking), _top_k=top_k)


def unpickled(plain_class: type) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(_training_class(plain_class))


@functools.cache
def _training_class(plain: type) -> type[TrainingExperts]:
    return type(f"Training{plain.__name__}", (TrainingExperts, plain), {"_plain_class": plain})


@functools.cache
def _refusal(recipe: Recipe, hidden: int, inner: int) -> str | None:
    """The op's own."""
    x, up, down, weights = (
        jax.ShapeDtypeStruct(shape, "bfloat16")
        for shape in ((1, hidden), (1, inner, hidden), (1, hidden, inner), (1, 1))
    )
    moe = functools.partial(jaxq.training.moe, recipe=recipe, backend="xla")
    try:
        jax.eval_shape(moe, x, up, up, down, jax.ShapeDtypeStruct((1, 1), "int32"), weights)
    except ValueError as error:
        return str(error)
    return None
