"""Buffers that hold bits."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn


class KeepsBits(nn.Module):
    """Its integer buffers are views of codes and scales. `half()` spares integers, but `type()` would convert them."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def sparing_bits(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(sparing_bits, recurse)


def follow_assigned_state(layer: nn.Module, *_: object) -> None:
    """A hook for loading with `assign=True`, which leaves a buffer that is no part of the state on the meta device."""
    witness = layer.get_buffer("_dtype_witness")
    if witness.is_meta:
        codes = next(buffer for name, buffer in layer.named_buffers() if name.endswith("codes"))
        layer.register_buffer("_dtype_witness", codes.new_empty(0, dtype=witness.dtype), persistent=False)
