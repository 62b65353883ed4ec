"""The quantizers."""

from collections.abc import Sequence

import jax
import numpy as np
import torch

import jaxq
from torch_bridge.ops.arguments import Format, Scale
from torch_bridge.runtime.qtensor import QTensor
from torch_bridge.runtime.typing import PyTree, TreeFunction
from torch_bridge.runtime.wrapper import define_op

Seed = torch.Tensor | int | None


def _seeded(op: TreeFunction) -> TreeFunction:
    def call(x: jax.Array, format: Format, seed: jax.Array | None, **options: PyTree) -> PyTree:
        return op(x, format, key=None if seed is None else jax.random.key(seed), **options)

    return call


def _seed(key: Seed, x: torch.Tensor) -> Seed:
    """As a tensor, so that a new seed is not a new program."""
    return torch.full((), int(key), device=getattr(x, "device", None)) if isinstance(key, (int, np.integer)) else key


_quantize = define_op(
    "quantize", _seeded(jaxq.quantize), differentiable=False, row_arguments=1, by_row=True, takes_extent=True
)
_from_parts = define_op("from_parts", jaxq.QArray.from_parts, differentiable=False)
_dequantize = define_op("dequantize", jaxq.dequantize, differentiable=False, row_arguments=1)
_fake_quantize = define_op(
    "fake_quantize", _seeded(jaxq.fake_quantize), row_arguments=1, by_row=True, takes_extent=True
)
_amax = define_op("amax", jaxq.amax, differentiable=False, row_arguments=1, takes_extent=True)
_lossless_twin = define_op("lossless_twin", jaxq.lossless_twin, differentiable=False)


def quantize(
    x: torch.Tensor, format: Format, *, scale: Scale = None, key: Seed = None, backend: str | None = None
) -> QTensor:
    """Rounds a tensor to a narrow format, and packs it as a `QTensor`: [`jaxq.quantize`][] for tensors.

    `key`, for stochastic rounding, is an integer seed.

    Example:
        ```python
        q = torch_bridge.quantize(torch.randn(8, 32), "nvfp4")
        values = torch_bridge.dequantize(q)
        ```
    """
    return _quantize(x, format, _seed(key, x), scale=scale, backend=backend)


def from_parts(
    codes: torch.Tensor, scales: torch.Tensor | float, format: Format, *, global_scale: Scale = None
) -> QTensor:
    """Builds a `QTensor` from stored codes and scales: [`jaxq.QArray.from_parts`][] for tensors, which are copied.

    Example:
        ```python
        q = torch_bridge.from_parts(torch.ones(8, 32).to(torch.float8_e4m3fn), 0.5, "fp8")
        ```
    """
    return _from_parts(codes, scales, format, global_scale=global_scale)


def dequantize(q: QTensor, dtype: torch.dtype | None = None, *, backend: str | None = None) -> torch.Tensor:
    """Decodes a `QTensor` to floating point: [`jaxq.dequantize`][] for tensors."""
    return _dequantize(q, dtype, backend=backend)


def fake_quantize(
    x: torch.Tensor,
    format: Format,
    *,
    tile: Sequence[int] | None = None,
    key: Seed = None,
    scale: Scale = None,
    dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Rounds a tensor to a format's values but leaves it wide: [`jaxq.fake_quantize`][] for tensors.

    `key`, for stochastic rounding, is an integer seed.
    """
    return _fake_quantize(x, format, _seed(key, x), tile=tile, scale=scale, dtype=dtype, backend=backend)


def amax(x: torch.Tensor, *, backend: str | None = None) -> torch.Tensor:
    """Finds the largest magnitude in a tensor: [`jaxq.amax`][] for tensors."""
    return _amax(x, backend=backend)


def lossless_twin(
    w: torch.Tensor, format: Format = "fp8_32x32", *, backend: str | None = None
) -> tuple[QTensor, torch.Tensor]:
    """Packs a weight, and tells whether that loses nothing: [`jaxq.lossless_twin`][] for tensors."""
    return _lossless_twin(w, format, backend=backend)
