"""A linear layer with weights and activations in rotated 4-bit codes."""

import torch
from torch import Tensor, nn

from jaxq import RotatedArray
from torch_bridge.nn.bits import KeepsBits, follow_assigned_state
from torch_bridge.ops.rotated import dequantize_rotated, described, quantize_rotated, rotated_linear, rotation


class RotatedLinear(KeepsBits):
    """A linear layer with its weight and its input in rotated 4-bit codes, after an RMSNorm if it has a `norm_weight`.

    Args:
        weight: `[out, in]`. Only its codes are kept.
        bias: `[out]`. A parameter is shared, and not copied.
        norm_weight: `[in]`, likewise. It multiplies, so pass `1 + weight` for a norm like Gemma's.
        rms_eps: The RMSNorm's epsilon.
        seed: That of the rotation. The state dict holds the rotation itself.

    Attributes:
        codes: The weight's, uint8 `[out, in / 2]`.
        norms: The lengths of its rows, as the bits of f32 `[out]`.
        permutation: The rotation's, int32 `[in]`.
        signs: The rotation's, int8 `[in]`.

    Example:
        ```python
        y = torch_bridge.RotatedLinear(torch.randn(8, 32))(torch.randn(4, 32))  # [4, 8]
        ```
    """

    codes: Tensor
    norms: Tensor
    permutation: Tensor
    signs: Tensor
    _dtype_witness: Tensor

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm_weight: Tensor | None = None,
        rms_eps: float = 1e-6,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(weight, Tensor) or weight.ndim != 2:
            raise RuntimeError(f"weight is {described(weight)}; pass a tensor [out, in]")
        self.out_features, self.in_features = weight.shape
        for name, vector, length in (("bias", bias, self.out_features), ("norm_weight", norm_weight, self.in_features)):
            if vector is not None and (not isinstance(vector, Tensor) or vector.shape != (length,)):
                raise RuntimeError(f"{name} is {described(vector)}; pass None or a tensor [{length}]")
        q = quantize_rotated(weight, rotation(self.in_features, seed, device=weight.device), rms_eps=rms_eps)
        # As integers, so that `model.half()` leaves the norms alone. An op's result may lie in larger storage.
        for name, part in q._replace(norms=q.norms.view(torch.int32))._asdict().items():
            self.register_buffer(name, part.clone())
        self.register_buffer("_dtype_witness", weight.new_empty(0), persistent=False)
        self.bias, self.norm_weight = (
            each if each is None or isinstance(each, nn.Parameter) else nn.Parameter(each)
            for each in (bias, norm_weight)
        )
        self.rms_eps = rms_eps
        self.register_load_state_dict_post_hook(follow_assigned_state)

    def quantized_weight(self) -> RotatedArray:
        """Returns the weight as a `RotatedArray`, which is a view of the buffers."""
        return RotatedArray(self.codes, self.norms.view(torch.float32), self.permutation, self.signs)

    @property
    def weight(self) -> Tensor:
        """The weight, decoded anew in the model's type, for code that reads it without calling the layer."""
        return dequantize_rotated(self.quantized_weight(), self._dtype_witness.dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Maps `[..., in]` to `[..., out]`."""
        return rotated_linear(x, self.quantized_weight(), self.bias, norm_weight=self.norm_weight, rms_eps=self.rms_eps)

    def extra_repr(self) -> str:
        norm = "" if self.norm_weight is None else f", rms_eps={self.rms_eps}"
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}{norm}"
