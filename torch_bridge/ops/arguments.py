"""What several ops do with their arguments on torch's side."""

from collections.abc import Sequence

import torch

import jaxq
from torch_bridge.runtime.typing import PyTree

Format = str | jaxq.Format
Scale = torch.Tensor | float | None
_WIDE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def under_autocast(x: PyTree, *others: PyTree) -> Sequence[PyTree]:
    """A product's arguments, as `torch.nn.functional.linear` would cast them."""
    if not isinstance(x, torch.Tensor) or not torch.is_autocast_enabled(kind := "cuda" if x.is_cuda else "cpu"):
        return x, *others
    dtype = torch.get_autocast_dtype(kind)
    return [t.to(dtype) if isinstance(t, torch.Tensor) and t.dtype in _WIDE_DTYPES else t for t in (x, *others)]


def refuse_out_of_range(name: str, values: object, least: int, most: int) -> None:
    """Only where that needs no wait for a device."""
    if not torch.compiler.is_compiling() and type(values) is torch.Tensor and values.is_cpu:
        outside = values[(values.long() < least) | (values.long() > most)]
        if len(outside):
            raise RuntimeError(f"{name} holds {outside[0].item()}, but its values must be from {least} to {most}")
