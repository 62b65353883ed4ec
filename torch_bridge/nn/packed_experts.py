"""A transformers model's experts, packed."""

import functools

import torch
from torch import Tensor, nn

import jaxq
from torch_bridge import ops
from torch_bridge.nn import stacks
from torch_bridge.nn.bits import follow_assigned_state
from torch_bridge.nn.experts import Experts, Weight
from torch_bridge.ops.arguments import refuse_out_of_range
from torch_bridge.ops.experts import Stacked
from torch_bridge.runtime.qtensor import QTensor
from torch_bridge.runtime.typing import PyTree


class PackedExperts(Experts):
    """What `quantize_model` puts in place of the module in which transformers stacks a layer's experts.

    Attributes:
        source: The module that it replaced, on the meta device.
        top_k: How many experts a token has, if the model says so.
        is_fused: Whether it runs `moe`, which needs an `ExpertVariant`'s activation and an `act_format` that `moe`
            takes. Otherwise it runs two `grouped_linear`s around the module's own activation.
    """

    source: nn.Module  # On the meta device, and no child.
    _dtype_witness: Tensor

    def __init__(self, source: nn.Module, layer: Stacked, act_format: jaxq.Format | None, top_k: int | None) -> None:
        variant = stacks.variant_of(source)
        self._hold(layer._replace(variant=(variant or jaxq.ExpertVariant())._replace(act_format=act_format)))
        vars(self)["source"], self.top_k = stacks.emptied(source), top_k
        self.is_fused = variant is not None and (act_format is None or _scales_short_runs(act_format))
        witness = torch.empty(0, dtype=source.get_parameter(stacks.DOWN).dtype, device=layer.down.device)
        self.register_buffer("_dtype_witness", witness, persistent=False)
        self.register_load_state_dict_post_hook(follow_assigned_state)

    @property
    def num_experts(self) -> int:
        """How many experts the layer has."""
        return len(self.source.get_parameter(stacks.DOWN))

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        """Takes tokens `[T, H]` with ids and weights `[T, k]`, or Llama 4's `[E * T, H]` alone, already weighted."""
        if top_k_index is None or top_k_weights is None:
            own = functools.partial(PackedExperts.forward, self)
            return stacks.of_every_token(own, hidden_states, self.num_experts, self.top_k)
        if top_k_index.is_cpu:  # Only there are ids checked. transformers marks a slot that has no expert with E.
            refuse_out_of_range("ids", top_k_index, -1, self.num_experts)
            top_k_index = top_k_index.masked_fill(top_k_index == self.num_experts, -1)
        if self.is_fused:
            return super().forward(hidden_states, top_k_index, top_k_weights)
        layer, ids = self.stacked(), top_k_index.flatten().long()
        ids = ids.masked_fill((ids < 0) | (ids > self.num_experts), self.num_experts)
        slots = hidden_states.repeat_interleave(top_k_index.shape[-1], 0)
        hidden = stacks.gated(self.source, self._product(slots, ids, layer.gate_up, layer.gate_up_bias))
        parts = self._product(hidden, ids, layer.down, layer.down_bias)[:, 0].unflatten(0, top_k_index.shape)
        return (parts.float() * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)

    def unpacked(self) -> nn.Module:
        """Returns the module that it stands in for, uninitialized, to load a state into."""
        return stacks.emptied(self.source, self._dtype_witness.device, self._dtype_witness.dtype)

    @torch.no_grad()
    def decoded(self) -> nn.Module:
        """Returns the module that it stands in for, with the rounded weights."""
        module, layer, stacking = self.unpacked(), self.stacked(), stacks.stacking_of(self.source)
        assert stacking
        for name, parameter in module.named_parameters():
            values = getattr(layer, name.replace("_proj", ""))
            values = ops.dequantize(values, parameter.dtype) if isinstance(values, QTensor) else values
            members = stacks.members_of(parameter, name, stacking)
            members.copy_(values.view(members.shape))
        return module

    def extra_repr(self) -> str:
        formats = dict.fromkeys(each.format.name for each in self.stacked()[:2] if isinstance(each, QTensor))
        return f"{self.num_experts}, format={'+'.join(formats)}, fused={self.is_fused}"

    def _product(self, rows: Tensor, ids: Tensor, w: Weight, bias: Tensor | None) -> Tensor:
        """Each row times each member of its expert: [rows, members, out]. The id E sorts last, and gives zeros."""
        if self.variant.act_format:
            rows = ops.fake_quantize(rows, self.variant.act_format)
        members = w.shape[1] if len(w.shape) == 4 else 1
        matrices = (ids[:, None] * members + torch.arange(members, device=ids.device)).flatten()
        order = matrices.argsort(stable=True)
        sizes = ids.new_zeros((self.num_experts + 1) * members).scatter_add_(0, matrices, torch.ones_like(matrices))
        bias = None if bias is None else bias.flatten(0, -2)
        results = ops.grouped_linear(rows[order // members], _as_matrices(w), sizes[:-members], bias)
        return results[order.argsort()].unflatten(0, (-1, members))


def _scales_short_runs(format: jaxq.Format) -> bool:
    return any(_storage(format) == _storage(jaxq.get_format(each)) for each in ("fp8_1x128", "mxfp8", "mxfp4"))


def _storage(format: jaxq.Format) -> tuple[PyTree, ...]:
    return format.codes_per_byte, format.block, format.scale_dtype


def _as_matrices(w: Weight) -> Weight:
    """[E, members, out, in] as [E * members, out, in]."""
    if isinstance(w, Tensor):
        return w.flatten(0, -3)
    global_scale = None if w.global_scale is None else w.global_scale.flatten()
    return QTensor(w.codes.flatten(0, -3), w.scales.flatten(0, -3), global_scale, w.format)
