"""Expert layers."""

from typing import Self

import jax
import torch
from torch import Tensor, nn

import jaxq
from torch_bridge.nn.linear import PackedWeight, as_stored, refuse_other_encodings
from torch_bridge.ops.arguments import Format
from torch_bridge.ops.experts import Stacked, moe
from torch_bridge.runtime import shortcut
from torch_bridge.runtime.qtensor import QTensor
from torch_bridge.runtime.typing import PyTree
from torch_bridge.runtime.wrapper import define_op

Weight = Tensor | QTensor


def _stack_in_jax(
    *weights: jax.Array | jaxq.QArray, **options: PyTree
) -> tuple[jax.Array | jaxq.QArray, jax.Array | None]:
    experts = jaxq.Experts(*weights, **options)
    return experts.gate_up, experts.gate_up_bias


_stack = define_op("Experts", _stack_in_jax, differentiable=False)


class Experts(nn.Module):
    """A mixture-of-experts layer: [`jaxq.Experts`][] as a module, of tensors or `QTensor`s, which it copies.

    Wide weights and biases become its parameters, and each quantized weight a `PackedWeight`.

    Example:
        ```python
        experts = torch_bridge.Experts(*(torch_bridge.quantize(w, "mxfp4") for w in torch.randn(3, 4, 32, 32)))
        x, router = torch.randn(2, 32), torch.randn(4, 32)
        y = experts(x, *torch_bridge.route(x, router, top_k=2))  # [2, 32]
        ```
    """

    gate_up: PackedWeight | nn.Parameter
    down: PackedWeight | nn.Parameter
    gate_up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None

    def __init__(
        self,
        gate: Weight,
        up: Weight,
        down: Weight,
        *,
        variant: str | jaxq.ExpertVariant = "swiglu",
        biases: tuple[Tensor, Tensor, Tensor] | None = None,
        shared: "Experts | None" = None,
        act_format: Format | None = None,
    ) -> None:
        gate_up, gate_up_bias = _stack(gate, up, down, variant=variant, biases=biases, act_format=act_format)
        variant = jaxq.get_variant(variant)
        variant = variant if act_format is None else variant._replace(act_format=jaxq.get_format(act_format))
        self._hold(Stacked(gate_up, down, gate_up_bias, biases and biases[2], shared, variant))

    @classmethod
    def from_jax(cls, experts: jaxq.Experts) -> Self:
        """Copies a `jaxq.Experts`, such as `jaxq.load_experts` returns."""
        shared = None if experts.shared is None else cls.from_jax(experts.shared)
        module = cls.__new__(cls)
        module._hold(Stacked.from_jax(experts)._replace(shared=shared))
        return module

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Runs `moe` on tokens `[..., H]`, with their experts' ids and weights, both `[..., k]`."""
        inputs = x, ids, weights
        if torch.compiler.is_compiling() or self.shared is not None or not _are_on_a_gpu(inputs):
            return self._moe(*inputs)
        if not ((gate_up := as_stored(self.gate_up)) and (down := as_stored(self.down))):
            return self._moe(*inputs)
        stored = *gate_up[1], *down[1], self.gate_up_bias, self.down_bias
        return shortcut.call(self._moe, (gate_up[0], down[0], self.variant), inputs, stored)

    def stacked(self) -> Stacked:
        """Returns its weights, biases and variant, as the arguments of `jaxq.Experts.from_stacked`."""
        gate_up, down = [each() if isinstance(each, PackedWeight) else each for each in (self.gate_up, self.down)]
        shared = None if self.shared is None else self.shared.stacked()
        return Stacked(gate_up, down, self.gate_up_bias, self.down_bias, shared, self.variant)

    def _moe(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return moe(x, self, ids, weights)

    def _hold(self, layer: Stacked) -> None:
        super().__init__()
        for name in layer._fields[:4]:
            value = getattr(layer, name)
            if isinstance(value, QTensor):
                self.add_module(name, PackedWeight(value))
            else:
                self.register_parameter(name, None if value is None else nn.Parameter(value.detach().clone()))
        self.shared: Experts | None = layer.shared
        self.variant = layer.variant
        self.register_load_state_dict_pre_hook(refuse_other_encodings)


def _are_on_a_gpu(inputs: tuple[Tensor, ...]) -> bool:
    """On the CPU, `moe` checks each call's ids."""
    return all(isinstance(t, Tensor) and t.is_cuda for t in inputs)
