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
    """Codes with their scales. The fields are `jaxq.QArray`'s, and ops check them as they check its."""

    codes: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor | None
    format: jaxq.Format = dataclasses.field(metadata={"static": True})
    source_dtype: torch.dtype = dataclasses.field(default=torch.bfloat16, metadata={"static": True})

    @property
    def shape(self) -> torch.Size:
        *leading, width = self.codes.shape
        return torch.Size((*leading, width * 8 // _bits_of(jaxq.get_format(self.format).element.name)))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(part.numel() * part.element_size() for part in _parts(self) if part is not None)

    def to(self, device: torch.device | str) -> "QTensor":
        return self._map(lambda part: part.to(device))

    def detach(self) -> "QTensor":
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
