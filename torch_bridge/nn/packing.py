"""Quantizes a module tree's weights as a plan says, and builds the layers that hold them."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

import jaxq
from torch_bridge import ops
from torch_bridge.nn import offloading, stacks
from torch_bridge.nn.experts import Weight
from torch_bridge.nn.linear import PackedWeight, QuantizedLinear, is_conv1d
from torch_bridge.nn.packed_experts import PackedExperts
from torch_bridge.nn.survey import linear_weight
from torch_bridge.nn.training import TrainingLinear
from torch_bridge.nn.training_experts import TrainingExperts
from torch_bridge.ops.experts import Stacked
from torch_bridge.runtime.dtypes import to_torch_dtype
from torch_bridge.runtime.qtensor import QTensor


class Packer:
    """Takes the weights one at a time, and holds a wide one only until the rest of its fused group has come."""

    def __init__(self, plan: jaxq.plan.Plan) -> None:
        self.formats, self._plan = plan.formats, plan
        self._waiting: dict[str, Tensor] = {}
        self._packed: dict[str, PackedWeight] = {}
        self._tied: dict[tuple[int, bool, jaxq.Format], PackedWeight] = {}

    def add_model(self, model: nn.Module, names: Iterable[str] | None = None) -> None:
        """Those of its weights, or of these, that have not come yet."""
        for name in self.formats if names is None else names:
            if name in self._packed or name in self._waiting:
                continue
            format, module = self.formats[name], model.get_submodule(name.rpartition(".")[0])
            with offloading.onloaded(module):
                parameter = module.get_parameter(name.rpartition(".")[2])
                tie = id(parameter), self._plan[name].weight.is_transposed, format
                if isinstance(module, TrainingLinear) and module.recipe.weight == format and not parameter.is_meta:
                    self._packed[name] = PackedWeight(module.quantized_weight())
                elif isinstance(module, TrainingExperts) and module.recipe.weight == format and not parameter.is_meta:
                    self._packed[name] = PackedWeight(module.quantized_stack(name.rpartition(".")[2]))
                else:
                    self.add(name, parameter)
                if name in self._packed and not offloading.is_offloaded(module):
                    self._packed[name] = self._tied.setdefault(tie, self._packed[name])
        while self._waiting:  # For layers that were trained, and so never came.
            self._quantize([next(iter(self._waiting))])

    def add(self, name: str, values: Tensor) -> None:
        """`values` lie as the model holds them."""
        weight, format = self._plan[name].weight, self.formats[name]
        if weight.stacking:
            with naming(name):
                members = stacks.members_of(values.detach(), name.rpartition(".")[2], weight.stacking)
                self._packed[name] = PackedWeight(
                    quantized_stack([_quantized_together(list(each), format) for each in members])
                )
            return
        self._waiting[name] = values.detach().T if weight.is_transposed else values.detach()
        if self._waiting.keys() >= set(group := self.group_of(name)):
            self._quantize(group)

    def group_of(self, name: str) -> list[str]:
        """The weights that share this one's global scale, itself included."""
        format = self.formats[name]
        fused = jaxq.plan.fused_with(name, self.formats) if format.two_level else [name]
        return [each for each in fused if self.formats[each] == format]

    def layers(self, model: nn.Module, act_format: jaxq.Format | None) -> dict[str, nn.Module]:
        """The replacement of each module whose weights have come."""
        layers: dict[str, nn.Module] = {}
        made: dict[tuple[object, ...], nn.Module] = {}  # A module that is used twice stays one.
        for name in dict.fromkeys(each.rpartition(".")[0] for each in self._packed):
            module = model.get_submodule(name)
            own = {each: self._packed.pop(f"{name}.{each}", None) for each in ("weight", *stacks.STACKS)}
            key = module, *(each and each.format for each in own.values())
            with offloading.onloaded(module):
                if key in made:
                    pass
                elif own["weight"]:
                    made[key] = packed_linear(module, own["weight"], act_format)
                else:
                    made[key] = packed_experts(model, name, _stacked(module, own), act_format)
            layers[name] = made[key]
        return layers

    def _quantize(self, names: list[str]) -> None:
        with naming(names[0]):
            matrices = _quantized_together([self._waiting.pop(name) for name in names], self.formats[names[0]])
        self._packed |= {name: PackedWeight(q) for name, q in zip(names, matrices, strict=True)}


def packed_linear(
    layer: nn.Module, packed: PackedWeight, act_format: jaxq.Format | None, act_scale: Tensor | None = None
) -> QuantizedLinear:
    bias = dict(layer.named_parameters(recurse=False)).get("bias")
    replacement = QuantizedLinear(packed, bias, layer.get_parameter("weight").dtype, act_format, act_scale)
    replacement.was_conv1d = is_conv1d(layer) or getattr(layer, "was_conv1d", getattr(layer, "is_transposed", False))
    return replacement


def packed_experts(model: nn.Module, name: str, layer: Stacked, act_format: jaxq.Format | None) -> PackedExperts:
    module = model.get_submodule(name)
    source = module.source if isinstance(module, TrainingExperts) else module
    return PackedExperts(source, layer, act_format, stacks.top_k_of(model, name))


def quantized_linear(layer: nn.Module, format: jaxq.Format, act_format: jaxq.Format | None) -> QuantizedLinear:
    """Of a layer on its own."""
    weight = linear_weight(layer)
    assert weight is not None
    return packed_linear(layer, PackedWeight(*_quantized_together([weight.detach()], format)), act_format)


@contextlib.contextmanager
def naming(weight: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(f"cannot quantize {weight}: {error}") from error


def shared_scale(matrices: Sequence[Tensor], format: jaxq.Format) -> float | None:
    """The global scale for a group of several, if the format has one."""
    is_shared = format.two_level and len(matrices) > 1
    return jaxq.plan.shared_global_scale((ops.amax(each).item() for each in matrices), format) if is_shared else None


def _quantized_together(matrices: Sequence[Tensor], format: jaxq.Format) -> list[QTensor]:
    """Under one global scale, if the format has one."""
    if matrices[0].is_meta:
        return [_on_meta(each.shape, format) for each in matrices]
    scale = shared_scale(matrices, format)
    # As a tensor, so that a new scale is not a new program.
    scales = [None if scale is None else each.new_full((), scale, dtype=torch.float32) for each in matrices]
    return [ops.quantize(each, format, scale=own) for each, own in zip(matrices, scales, strict=True)]


def quantized_stack(experts: Sequence[Sequence[QTensor]]) -> QTensor:
    """Each expert's members as [E, members, out, in]. An axis of one member is dropped."""
    matrices, format = [q for members in experts for q in members], experts[0][0].format
    leading = (len(experts), len(experts[0])) if len(experts[0]) > 1 else (len(experts),)

    def stacked(parts: list[Tensor]) -> Tensor:
        as_bytes = torch.stack([each.reshape(-1).view(torch.uint8) for each in parts])
        return as_bytes.view(parts[0].dtype).view((*leading, *parts[0].shape))

    global_scales = [q.global_scale for q in matrices if q.global_scale is not None]
    global_scale = stacked(global_scales) if global_scales else None
    return QTensor(stacked([q.codes for q in matrices]), stacked([q.scales for q in matrices]), global_scale, format)


def _on_meta(shape: torch.Size, format: jaxq.Format) -> QTensor:
    rows, columns = shape
    codes = torch.empty(rows, columns // format.codes_per_byte, dtype=to_torch_dtype(format.codes_dtype), device="meta")
    scales = codes.new_empty(format.scales_shape((rows, columns)), dtype=to_torch_dtype(format.scale_dtype))
    return QTensor(codes, scales, codes.new_empty((), dtype=torch.float32) if format.two_level else None, format)


def _stacked(module: nn.Module, packed: Mapping[str, PackedWeight | None]) -> Stacked:
    stacking, parameters = stacks.stacking_of(module), dict(module.named_parameters())
    assert stacking

    def part(name: str) -> Weight | None:
        if own := packed.get(name):
            return own()
        if name not in parameters:
            return None
        return stacks.members_of(parameters[name], name, stacking).squeeze(1).contiguous()

    gate_up, down, gate_up_bias, down_bias = (part(name + end) for end in ("", "_bias") for name in stacks.STACKS)
    return Stacked(gate_up, down, gate_up_bias, down_bias, None, jaxq.ExpertVariant())
