"""A `jaxq.QArray` as PyTorch sees it."""

import dataclasses
from collections.abc import Callable

import jax
import torch

import jaxq
from torch_bridge.runtime.dtypes import to_jax_dtype, to_torch_dtype
from torch_bridge.runtime.typing import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QTensor:
    """A quantized tensor, as codes with their scales: [`jaxq.QArray`][], with tensors for its fields.

    `quantize` and `from_parts` make one. It is no `torch.Tensor`, so only the bridge's ops take it.

    Attributes:
        codes: The rounded values. 4-bit and 6-bit codes are packed in uint8.
        scales: One for each block.
        global_scale: None, or for NVFP4, the f32 factor of all the scales.
        format: What the codes and scales mean.
        source_dtype: The type that `dequantize` gives by default.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor | None
    format: jaxq.Format = dataclasses.field(metadata={"static": True})
    source_dtype: torch.dtype = dataclasses.field(default=torch.bfloat16, metadata={"static": True})

    @property
    def shape(self) -> torch.Size:
        """The shape of the values that it stands for."""
        *leading, width = self.codes.shape
        return torch.Size((*leading, width * 8 // _bits_of(jaxq.get_format(self.format).element.name)))

    @property
    def device(self) -> torch.device:
        """Where its codes are."""
        return self.codes.device

    @property
    def nbytes(self) -> int:
        """The size of its codes and scales, in bytes."""
        return sum(part.numel() * part.element_size() for part in _parts(self) if part is not None)

    def to(self, device: torch.device | str) -> "QTensor":
        """Returns it on that device."""
        return self._map(lambda part: part.to(device))

    def detach(self) -> "QTensor":
        """Returns it with its tensors detached from autograd's graph."""
        return self._map(torch.Tensor.detach)

    def _map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "QTensor":
        """Not `jax.tree.map`, which torch.compile cannot trace."""
        global_scale = None if self.global_scale is None else function(self.global_scale)
        return QTensor(function(self.codes), function(self.scales), global_scale, self.format, self.source_dtype)


def as_qarray(q: QTensor) -> jaxq.QArray:
    """The same leaves in JAX's container."""
    return jaxq.QArray(*_parts(q), jaxq.get_format(q.format), to_jax_dtype(q.source_dtype))


def as_qtensor(q: jaxq.QArray) -> QTensor:
    """The same leaves in torch's container."""
    return QTensor(*_parts(q), q.format, to_torch_dtype(q.source_dtype))


@torch.compiler.assume_constant_result
def _bits_of(element: PyTree) -> int:
    """Given its name, since TorchDynamo cannot look up a NumPy type."""
    return dataclasses.replace(jaxq.get_format("mxfp4"), element=element).codes.bits


def _parts(q: QTensor | jaxq.QArray) -> tuple[PyTree, PyTree, PyTree]:
    return q.codes, q.scales, q.global_scale
