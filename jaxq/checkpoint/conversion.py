"""`quantize_weights`."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeGuard, TypeVar

import jax
import numpy as np

from jaxq.checkpoint.entries import Tensor
from jaxq.checkpoint.fusion import fused_with
from jaxq.formats.dtypes import E4M3, WIDE_DTYPES, largest
from jaxq.formats.format import Format, get_format
from jaxq.formats.qarray import QArray
from jaxq.names import is_skipped
from jaxq.ops.quantize import amax, quantize

# Modules whose matrices are not linear layers' (embeddings) or are too sensitive to round (heads and routers).
NOT_QUANTIZED = (
    "*embed*",
    "*_emb",
    "wte",
    "wpe",
    "shared",
    "relative_attention_bias",
    "*norm*",
    "*head",
    "gate",
    "router",
    "shared_expert_gate",
)

Value = TypeVar("Value")


class LazyMapping(Mapping[str, Value]):
    """Computes a value each time that it is asked for."""

    def __init__(self, names: Iterable[str], compute: Callable[[str], Value]) -> None:
        self._names, self._compute = dict.fromkeys(names), compute

    def __getitem__(self, name: str) -> Value:
        if name not in self._names:
            raise KeyError(name)
        return self._compute(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def quantize_weights(
    tensors: Mapping[str, Tensor], format: str | Format, *, skip: Iterable[str] = NOT_QUANTIZED
) -> Mapping[str, Tensor]:
    """A lazy mapping for `save`, in which each floating-point matrix called "<module>.weight" is quantized.

    NVFP4 projections that engines fuse share their global scale. A matrix whose rows are not made of whole blocks stays
    as it is, unless the blocks are square, since no dialect could hold it.

    Args:
        tensors: JAX or NumPy arrays by name.
        format: A name or a `Format`.
        skip: Modules to leave, with all that they hold: whole parts of a dotted name, or globs of them. To leave
            more than the default, pass `[*jaxq.NOT_QUANTIZED, ...]`.
    """
    format, patterns = get_format(format), [skip] if isinstance(skip, str) else list(skip)

    def is_quantized(value: Tensor, name: str) -> TypeGuard[jax.Array | np.ndarray]:
        if isinstance(value, QArray) or np.ndim(value) != 2:
            return False
        return not why_wide(name, value.shape, value.dtype, format, patterns)

    @functools.cache
    def largest_magnitude(name: str) -> np.float32:
        value = tensors[name]
        return np.float32(np.asarray(amax(value)) if is_quantized(value, name) else 0)

    def compute(name: str) -> Tensor:
        value = tensors[name]
        if not is_quantized(value, name):
            return value
        fused = fused_with(name, tensors) if format.two_level else []
        top = max(map(largest_magnitude, fused)) if len(fused) > 1 else 0
        scale = np.float32(top) / np.float32(largest(format.element) * largest(E4M3))
        return quantize(value, format, scale=scale if 0 < scale < np.inf else None)

    return LazyMapping(tensors, compute)


def why_wide(name: str, shape: tuple[int, ...], dtype: np.dtype, format: Format, skip: Sequence[str]) -> str | None:
    """Why `quantize_weights` leaves a tensor as it is, or None if it quantizes it."""
    group = (format.block[1] or 1) if format.block[0] == 1 else 1
    if dtype not in WIDE_DTYPES:
        return f"its type is {dtype}"
    if len(shape) != 2:
        return "not a matrix"
    if not name.endswith(".weight"):
        return "not called <module>.weight"
    if pattern := next((each for each in skip if is_skipped(name.removesuffix(".weight"), each)), None):
        return f"matches {pattern}"
    return f"rows are not whole groups of {group}" if shape[1] % group else None
