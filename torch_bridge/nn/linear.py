"""A linear layer whose weight stays packed."""

import torch
from torch import nn

import jaxq
from torch_bridge import ops
from torch_bridge.runtime.dtypes import to_torch_dtype
from torch_bridge.runtime.qtensor import QTensor

_INTEGERS = {1: torch.uint8, 4: torch.int32}


class PackedWeight(nn.Module):
    """A QTensor's parts as buffers. They are viewed as integers, so that `model.half()` leaves them alone."""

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
        global_scale = None if self.global_scale is None else self.global_scale.view(torch.float32)
        return QTensor(
            self.codes.view(self._codes_dtype), self.scales.view(self._scales_dtype), global_scale, self.format
        )


class QuantizedLinear(nn.Module):
    """Stands in for an `nn.Linear`. Gradients reach its input and its bias."""

    act_scale: torch.Tensor | None
    _dtype_witness: torch.Tensor

    def __init__(
        self,
        packed: PackedWeight,
        bias: nn.Parameter | None,
        dtype: torch.dtype,
        act_format: jaxq.Format | None = None,
        act_scale: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        self.packed, self.bias, self.act_format = packed, bias, act_format
        self.out_features, self.in_features = packed().shape
        self.register_buffer("act_scale", None if act_scale is None else act_scale.view(torch.int32).clone())
        self.register_buffer("_dtype_witness", packed.codes.new_empty(0, dtype=dtype), persistent=False)
        self.register_load_state_dict_pre_hook(refuse_other_encodings)

    @property
    def weight(self) -> torch.Tensor:
        """Decoded anew in the model's type, for code that reads a layer's weight without calling it."""
        return ops.dequantize(self.packed(), self._dtype_witness.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        act_scale = None if self.act_scale is None else self.act_scale.view(torch.float32)
        return ops.linear(x, self.packed(), self.bias, act_format=self.act_format, act_scale=act_scale)

    def extra_repr(self) -> str:
        formats = self.packed.format.name + ("" if self.act_format is None else f", act_format={self.act_format.name}")
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, format={formats}"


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
