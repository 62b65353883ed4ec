"""A linear layer that trains in a recipe."""

import abc
import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

import jaxq
from torch_bridge.nn import fsdp, gathering, offloading, passes
from torch_bridge.nn.bits import KeepsBits
from torch_bridge.nn.linear import is_conv1d
from torch_bridge.runtime import private
from torch_bridge.runtime.program import as_runtime_errors
from torch_bridge.runtime.qtensor import QTensor
from torch_bridge.runtime.typing import PyTree
from torch_bridge.runtime.wrapper import define_op

Recipe = jaxq.training.Recipe


class Training(KeepsBits):
    """All of a `TrainingLinear` but its base class."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    scaling: Tensor | None
    gathers_fp8 = False

    def __init__(
        self, weight: nn.Parameter, bias: nn.Parameter | None, recipe: str | Recipe, is_transposed: bool
    ) -> None:
        nn.Module.__init__(self)  # The base class would make parameters of its own.
        self.weight, self.bias = weight, bias
        with as_runtime_errors():
            recipe = jaxq.training.get_recipe(recipe)
        self._start(recipe, is_transposed)

    def _start(self, recipe: Recipe, is_transposed: bool) -> None:
        if not hasattr(self, "scaling"):
            self.register_load_state_dict_pre_hook(_start_a_missing_history)
            self.register_load_state_dict_post_hook(mark_shard)
        self.recipe, self.is_transposed = recipe, is_transposed
        self.out_features, self.in_features = self.matrix().shape
        state = torch.zeros((3, 1 + recipe.history), dtype=torch.int32, device=fsdp.compute_device(self.weight))
        self.register_buffer("scaling", state if recipe.history else None)

    def __setattr__(self, name: str, value: PyTree) -> None:
        super().__setattr__(name, value)
        if name == "weight":  # This is how `fully_shard` hands over a shard.
            mark_shard(self)

    def forward(self, x: Tensor) -> Tensor:
        """Maps `[..., in]` to `[..., out]`."""
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        is_recorded = torch.is_grad_enabled()
        saving = passes.Saving(
            is_recorded,
            is_recorded and passes.rows_vary(x, self.out_features, self.recipe),
            private.is_under_fsdp(self),
        )
        return passes.Linear.apply(x, self.matrix(), self.bias, self.scaling, self.recipe, saving)

    def matrix(self) -> Tensor:
        """Returns the wide weight as `[out, in]`, whichever way round it is held."""
        return self.weight.t() if self.is_transposed else self.weight

    def quantized_weight(self) -> QTensor:
        """Returns the rounded weight by which the next call multiplies, `[out, in]`."""
        if fsdp.is_sharded(self.weight) or isinstance(self.weight, gathering.GatheredWeight):
            raise RuntimeError("the weight is sharded; call export(model) on every rank")
        return rounded_as_by(self, self.matrix())

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, {self.recipe.weight.name}"

    def reset_parameters(self) -> None:
        """Draws new parameters as `nn.Linear` does, and starts the history anew."""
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
        mark_shard(self)
        return self


class TrainingLinear(Training, nn.Linear, metaclass=abc.ABCMeta):  # type: ignore[misc]
    """An `nn.Linear` that trains in a narrow format, as `train_model` makes it: [`jaxq.training.linear`][] as a module.

    It takes over the parameters of an `nn.Linear` or a transformers `Conv1D`, which stay wide. Under autocast the input
    is cast, and the weight is rounded from its own type.

    Attributes:
        recipe: How its three products are rounded.
        is_transposed: Whether the weight is `[in, out]`, as a `Conv1D`'s is.
        scaling: None, or for a recipe with a history, its state. It is viewed as integers, so that `half()` spares it.
        gathers_fp8: Whether FSDP2 would gather the weight as FP8. `train_model` decides that.
    """


def training_linear(layer: nn.Module, recipe: Recipe) -> Training:
    kind: type[Training] = TrainingLinear
    is_transposed = is_conv1d(layer) or (isinstance(layer, Training) and layer.is_transposed)
    if is_transposed:
        from torch_bridge.nn.conv1d import TrainingConv1D  # It needs transformers.

        kind = TrainingConv1D
    if private.is_under_fsdp(layer):  # It would go on handing the weights to the old module.
        fsdp.set_own_class(layer, kind)
        assert isinstance(layer, Training)
        layer._start(recipe, is_transposed)
        return layer
    parameters = dict(layer.named_parameters(recurse=False))
    replacement = kind(parameters["weight"], parameters.get("bias"), recipe, is_transposed)
    if replacement.scaling is not None and (device := offloading.execution_device(layer)) is not None:
        replacement.scaling = torch.zeros_like(replacement.scaling, device=device)
    return replacement


def mark_shard(layer: Training, *_others: object) -> None:
    """After whatever may have given the layer a new one. Pickles name this hook."""
    gathering.mark(layer.weight, gathers_fp8=layer.gathers_fp8)


def rounded_as_by(layer: Training, matrix: Tensor) -> QTensor:
    return _quantized_weight(matrix, layer.scaling, layer.recipe)


def _start_a_missing_history(layer: Training, state: dict[str, Tensor], prefix: str, *_others: object) -> None:
    """So that a checkpoint from before the conversion loads."""
    if layer.scaling is not None and f"{prefix}weight" in state:
        state.setdefault(f"{prefix}scaling", torch.zeros_like(layer.scaling, device=state[f"{prefix}weight"].device))


advanced = define_op(
    "training.advanced", lambda state: jaxq.training.advanced(state.view("float32")).view("int32"), differentiable=False
)
_quantized_weight = define_op(
    "training.quantized_weight",
    lambda w, state, recipe: jaxq.training.quantized_weight(w, recipe, scales=gathering.scales_of(state, recipe)),
    differentiable=False,
)
