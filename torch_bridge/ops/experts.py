"""Expert layers."""

from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import jaxq
from jaxq.runtime import padding
from torch_bridge.ops.arguments import refuse_out_of_range
from torch_bridge.runtime.transfer import to_torch
from torch_bridge.runtime.typing import PyTree, TreeFunction
from torch_bridge.runtime.wrapper import define_op


class Stacked(NamedTuple):
    """The arguments of `jaxq.Experts.from_stacked`."""

    gate_up: PyTree
    down: PyTree
    gate_up_bias: PyTree
    down_bias: PyTree
    shared: PyTree
    variant: jaxq.ExpertVariant

    @classmethod
    def from_jax(cls, experts: jaxq.Experts) -> Self:
        """On the same memory, and without the shared expert."""
        arrays = experts.gate_up, experts.down, experts.gate_up_bias, experts.down_bias
        gate_up, down, gate_up_bias, down_bias = (None if each is None else to_torch(each) for each in arrays)
        return cls(gate_up, down, gate_up_bias, down_bias, None, experts.variant)

    def in_jax(self) -> jaxq.Experts:
        return jaxq.Experts.from_stacked(*self._replace(shared=self.shared and self.shared.in_jax()))


class Layer(Protocol):
    """`torch_bridge.Experts`."""

    def stacked(self) -> Stacked: ...


def _of_stacked(op: TreeFunction) -> TreeFunction:
    def call(x: jax.Array, ids: jax.Array, weights: jax.Array, layer: Stacked, backend: str | None) -> PyTree:
        return op(x, layer.in_jax(), without_padding(ids), weights, backend=backend)

    return call


def without_padding(ids: jax.Array) -> jax.Array:
    """Rows that the bridge has added go to no expert."""
    extent = padding.take()
    return ids if extent is None else jnp.where(padding.is_real(ids.shape, extent), ids, ~jnp.zeros_like(ids))


_moe = define_op("moe", _of_stacked(jaxq.moe), row_arguments=3, takes_extent=True)
_moe_slots = define_op("moe_slots", _of_stacked(jaxq.moe_slots), differentiable=False, row_arguments=3)


def moe(x: Tensor, experts: Layer | Stacked, ids: Tensor, weights: Tensor, *, backend: str | None = None) -> Tensor:
    """Runs a mixture-of-experts layer: [`jaxq.moe`][] for tensors, with `torch_bridge.Experts` for its weights.

    The ids are checked on the CPU. On a GPU, one that is out of range means no expert.
    """
    return _moe(x, ids, weights, _checked(experts, ids), backend)


def moe_slots(
    x: Tensor, experts: Layer | Stacked, ids: Tensor, weights: Tensor, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Runs `moe` up to its sum: [`jaxq.moe_slots`][] for tensors, with `torch_bridge.Experts` for its weights."""
    return _moe_slots(x, ids, weights, _checked(experts, ids), backend)


def _checked(experts: Layer | Stacked, ids: Tensor) -> Stacked:
    layer = experts.stacked() if isinstance(experts, torch.nn.Module) and hasattr(experts, "stacked") else experts
    if not isinstance(layer, Stacked):
        raise RuntimeError(f"experts is a {type(experts).__name__}; pass torch_bridge.Experts(gate, up, down)")
    refuse_out_of_range("ids", ids, -1, layer.down.shape[0] - 1)
    return layer


_route = define_op("route", jaxq.route, row_arguments=1)


def route(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, top_k: int, variant: str | jaxq.ExpertVariant = "swiglu"
) -> tuple[Tensor, Tensor]:
    """Chooses each token's experts and their weights: [`jaxq.route`][] for tensors."""
    return _route(x, weight, bias, top_k=top_k, variant=variant)
