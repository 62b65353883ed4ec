"""Narrow types in 32-bit registers. Each value has one to itself, which holds its bits as an int32.

Memory and the conversions take them packed. LLVM sees through a packing that follows an unpacking.
"""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.bits import from_bits
from jaxq.formats.dtypes import BF16, F32
from jaxq.gpu.mosaic.ptx import I32
from jaxq.gpu.mosaic.simt.cta import Cta


def constant(value: np.ndarray) -> jax.Array:
    return jnp.asarray(value if value.dtype == F32 else value.view(f"u{value.itemsize}").astype(I32))


def packed(cta: Cta, fragment: jax.Array, dtype: np.dtype, count: int) -> jax.Array:
    """So many neighbours in each word."""
    parts = (part << (8 * dtype.itemsize * index) for index, part in enumerate(_dealt(cta, fragment, count)))
    return functools.reduce(operator.or_, parts)


def unpacked(cta: Cta, words: jax.Array, dtype: np.dtype, count: int) -> jax.Array:
    width = 8 * dtype.itemsize
    return _interleaved(cta, [_low_bits(words >> (width * index), dtype) for index in range(count)])


def converted(cta: Cta, fragment: jax.Array, source: np.dtype, target: np.dtype) -> jax.Array:
    """`astype`, where narrow integers are unsigned."""
    if source == target:
        return fragment
    if is_narrow_float(source):
        return converted(cta, _widened(cta, fragment, source), F32, target)
    if is_narrow_float(target):
        return _narrowed(cta, fragment.astype(F32), target)
    return fragment.astype(F32) if target == F32 else _low_bits(fragment.astype(I32), target)


def reinterpreted(fragment: jax.Array, dtype: np.dtype) -> jax.Array:
    return lax.bitcast_convert_type(fragment, F32 if dtype == F32 else I32)


def is_narrow_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype != F32


def _widened(cta: Cta, fragment: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype == BF16:
        return from_bits(fragment << 16)
    if cta.count(fragment) == 1:
        return cta.widen_pairs(fragment, dtype)[0]
    return _interleaved(cta, cta.widen_pairs(packed(cta, fragment, dtype, 2), dtype))


def _narrowed(cta: Cta, fragment: jax.Array, dtype: np.dtype) -> jax.Array:
    parts = _dealt(cta, fragment, min(2, cta.count(fragment)))
    return unpacked(cta, cta.narrow_pairs(parts[0], parts[-1], dtype), dtype, len(parts))


def _low_bits(words: jax.Array, dtype: np.dtype) -> jax.Array:
    return words if dtype.itemsize == I32.itemsize else words & (256**dtype.itemsize - 1)


def _dealt(cta: Cta, fragment: jax.Array, count: int) -> list[jax.Array]:
    return [cta.take([fragment], range(index, cta.count(fragment), count)) for index in range(count)]


def _interleaved(cta: Cta, parts: list[jax.Array]) -> jax.Array:
    return cta.take(parts, np.arange(len(parts) * cta.count(parts[0])).reshape(len(parts), -1).T.ravel().tolist())
