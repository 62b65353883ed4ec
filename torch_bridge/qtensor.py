"""A `jaxq.QArray` as PyTorch sees it."""

import dataclasses
from typing import Any, Self

import jax
import torch

import jaxq
from torch_bridge.dtypes import to_jax_dtype, to_torch_dtype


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
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * self.format.codes_per_byte))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in jax.tree.leaves(self))

    def to(self, device: torch.device | str) -> Self:
        return jax.tree.map(lambda tensor: tensor.to(device), self)


def as_qarray(q: QTensor) -> jaxq.QArray:
    """The same leaves in JAX's container."""
    return jaxq.QArray(*_parts(q), jaxq.get_format(q.format), to_jax_dtype(q.source_dtype))


def as_qtensor(q: jaxq.QArray) -> QTensor:
    """The same leaves in torch's container."""
    return QTensor(*_parts(q), q.format, to_torch_dtype(q.source_dtype))


def _parts(q: QTensor | jaxq.QArray) -> tuple[Any, Any, Any]:
    return q.codes, q.scales, q.global_scale
