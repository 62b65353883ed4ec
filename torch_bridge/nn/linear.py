"""A linear layer whose weight stays packed."""

import functools
import logging
from collections.abc import Hashable

import torch
from torch import nn

import jaxq
from torch_bridge import ops
from torch_bridge.nn import fsdp, offloading
from torch_bridge.nn.bits import KeepsBits, follow_assigned_state
from torch_bridge.nn.decoded import DecodedWeight
from torch_bridge.runtime import private, shortcut
from torch_bridge.runtime.dtypes import to_torch_dtype
from torch_bridge.runtime.program import as_runtime_errors
from torch_bridge.runtime.qtensor import QTensor
from torch_bridge.runtime.typing import PyTree

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class PackedWeight(KeepsBits):
    """A `QTensor` as a module, so that it is part of a model's state and moves with it.

    Its parts are buffers, which are viewed as integers so that `model.half()` leaves them alone.

    Args:
        q: What to hold. Its tensors are copied.

    Attributes:
        codes: The bits of q's codes.
        scales: The bits of its scales.
        global_scale: None, or the bits of its global scale.
        encoding: Text that names the element, the block and the scales' type, so that another format's state is
            refused.
        format: That of q.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor | None
    encoding: torch.Tensor

    def __init__(self, q: QTensor) -> None:
        super().__init__()
        self.format = q.format
        self._codes_dtype, self._scales_dtype = to_torch_dtype(q.format.codes_dtype), q.scales.dtype
        for name, part in (("codes", q.codes), ("scales", q.scales), ("global_scale", q.global_scale)):
            # A clone, since an op's result may lie in larger storage.
            self.register_buffer(name, None if part is None else part.view(_INTEGERS[part.itemsize]).clone())
        self.register_buffer("encoding", torch.tensor(list(_encoding(q.format)), dtype=torch.uint8, device=q.device))

    def forward(self) -> QTensor:
        """Returns the `QTensor`, as a view of the buffers."""
        global_scale = None if self.global_scale is None else self.global_scale.view(torch.float32)
        return QTensor(
            self.codes.view(self._codes_dtype), self.scales.view(self._scales_dtype), global_scale, self.format
        )


def as_stored(packed: object) -> tuple[Hashable, list[torch.Tensor | None]] | None:
    """What a `PackedWeight`'s buffers mean, and the buffers; or None if calling it might give anything else."""
    if type(packed) is not PackedWeight or private.has_forward_hooks(packed):
        return None
    own = private.members(packed)
    if "codes" not in own or "scales" not in own or "global_scale" not in own:  # They are parametrized, say.
        return None
    return (packed.format, packed._scales_dtype), [own["codes"], own["scales"], own["global_scale"]]


class QuantizedLinear(KeepsBits, nn.Linear):
    """An `nn.Linear` whose weight stays packed, as `quantize_model` makes it. Gradients reach its input and its bias.

    Args:
        packed: The weight, `[out, in]`.
        bias: None, or `[out]`. It is shared, and not copied.
        dtype: The model's type, in which `weight` is decoded.
        act_format: Quantizes the input too.
        act_scale: A fixed scale for that, as a tensor of one number.

    Attributes:
        was_conv1d: Whether it replaced a transformers `Conv1D`, whose weight is `[in, out]`.

    Example:
        ```python
        packed = torch_bridge.PackedWeight(torch_bridge.quantize(torch.randn(8, 32), "nvfp4"))
        y = torch_bridge.QuantizedLinear(packed, None, torch.float32)(torch.randn(4, 32))  # [4, 8]
        ```
    """

    bias: nn.Parameter
    act_scale: torch.Tensor | None
    was_conv1d = False
    _dtype_witness: torch.Tensor

    def __init__(
        self,
        packed: PackedWeight,
        bias: nn.Parameter | None,
        dtype: torch.dtype,
        act_format: str | jaxq.Format | None = None,
        act_scale: torch.Tensor | None = None,
    ) -> None:
        nn.Module.__init__(self)  # `nn.Linear` would make a weight.
        with as_runtime_errors():
            self.packed, self.act_format = packed, None if act_format is None else jaxq.get_format(act_format)
        self.register_parameter("bias", bias)
        self.out_features, self.in_features = packed().shape
        self.register_buffer("act_scale", None if act_scale is None else act_scale.float().view(torch.int32).clone())
        self.register_buffer("_dtype_witness", packed.codes.new_empty(0, dtype=dtype), persistent=False)
        self.register_load_state_dict_pre_hook(refuse_other_encodings)
        self.register_load_state_dict_post_hook(follow_assigned_state)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """The weight, `[out, in]`, decoded only if its values are used. A write makes the layer an `nn.Linear`."""
        q, witness = self.packed(), self._dtype_witness
        if torch.compiler.is_compiling():
            return ops.dequantize(q, witness.dtype)
        if q.codes.is_meta and not offloading.is_offloaded(self):
            return witness.new_empty(q.shape)
        packed, widen = self.packed, self._widen

        def decode() -> torch.Tensor:
            with offloading.onloaded(self):
                return ops.dequantize(packed(), witness.dtype)

        return DecodedWeight.of(witness, q.shape, decode, widen)

    def reset_parameters(self) -> None:
        """Does nothing, since only loading can fill a packed weight."""

    def unpacked(self) -> nn.Module:
        """Returns the layer that it stands in for, uninitialized, to load a state into."""
        with torch.device("meta"):
            layer: nn.Module = nn.Linear(self.in_features, self.out_features, self.bias is not None)
            if self.was_conv1d:
                from transformers.pytorch_utils import Conv1D

                layer = Conv1D(self.out_features, self.in_features)
        return layer.to(self._dtype_witness.dtype).to_empty(device=self._dtype_witness.device)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Maps `[..., in]` to `[..., out]`."""
        if torch.compiler.is_compiling():
            return self._product(x)
        own = private.members(self)
        if "bias" not in own or "act_scale" not in own or not (weight := as_stored(own.get("packed"))):
            return self._product(x)
        stored = *weight[1], own["bias"], own["act_scale"]
        return shortcut.call(self._product, (weight[0], self.act_format), (x,), stored)

    def extra_repr(self) -> str:
        formats = self.packed.format.name + ("" if self.act_format is None else f", act_format={self.act_format.name}")
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, format={formats}"

    def _load_from_state_dict(self, state: dict[str, torch.Tensor], prefix: str, *others: PyTree) -> None:
        """A calibrated state brings its static scale."""
        stored = state.get(f"{prefix}act_scale")
        if stored is not None and self.act_scale is None and self.act_format and self.act_format.has_outer_scale:
            self.act_scale = torch.empty_like(stored, dtype=torch.int32, device=self.packed.codes.device)
        super()._load_from_state_dict(state, prefix, *others)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        act_scale = None if self.act_scale is None else self.act_scale.view(torch.float32)
        return ops.linear(x, self.packed(), self.bias, act_format=self.act_format, act_scale=act_scale)

    def _widen(self, values: torch.Tensor) -> None:
        """Rounding them again would lose a small change, such as an adapter's."""
        if offloading.is_offloaded(self):
            raise RuntimeError("an offloaded packed weight cannot be written to; load the model without offloading")
        if isinstance(self, QuantizedLinear):  # It is not, at a second write.
            say_once("a packed weight was written to, and is now wide; quantize_model packs it again")
            del self.packed, self.act_format, self.act_scale, self._dtype_witness
            self._load_state_dict_post_hooks.clear()
            self.__class__ = nn.Linear  # type: ignore[assignment]
            offloading.rebind(self)
        self.register_parameter("weight", nn.Parameter(values, requires_grad=False))


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [in, out]."""
    kind = fsdp.own_class(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


@functools.cache
def say_once(message: str) -> None:
    logging.getLogger("jaxq").warning(message)


def _encoding(format: jaxq.Format) -> bytes:
    """What the stored bytes mean. State dicts hold this text, so it must not change."""
    rows, columns = (side or "all" for side in format.block)
    return f"{format.element.name} {rows}x{columns} {format.scale_dtype.name}".encode()


def refuse_other_encodings(layer: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
    """A hook for loading. Another format's bytes may have the right shapes, and would load without complaint."""
    for name, packed in layer.named_children():
        stored = state.get(f"{prefix}{name}.encoding")
        if isinstance(packed, PackedWeight) and stored is not None:
            text, own = bytes(stored.tolist()), _encoding(packed.format)
            if text != own:
                raise RuntimeError(
                    f"{prefix}{name}.codes were saved as {text.decode()!r}, but the model holds {own.decode()!r}; "
                    "quantize the model to the format that was saved"
                )
