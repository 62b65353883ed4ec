"""`concatenate`."""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from jaxq.formats.format import format_with
from jaxq.formats.qarray import QArray


def concatenate(parts: Iterable[QArray]) -> QArray:
    """Joins quantized arrays by their rows without changing a value, as when q, k and v are fused into one weight.

    A scale for a whole tensor becomes one for each row. So `fp8` parts give `fp8_row`, and `nvfp4` parts give a global
    scale for each row.

    Args:
        parts: Arrays of one format, `[..., N, K]`, that differ only in N. Only the last may end inside a block.

    Returns:
        `[..., the sum of N, K]`.

    Example:
        ```python
        w = jaxq.quantize(jnp.ones((16, 32)), "nvfp4")
        assert jaxq.concatenate([w, w]).shape == (32, 32)
        ```
    """
    parts = list(parts)
    if not parts or not all(isinstance(each, QArray) and each.ndim > 1 for each in parts):
        raise TypeError("concatenate takes one or more QArrays, of two axes or more")
    kinds = {(q.format, q.dtype, q.shape[:-2], q.shape[-1], q.global_scale is None) for q in parts}
    if len(kinds) > 1:
        seen = ", ".join(f"{q.format.name} {q.dtype} {q.shape}" for q in parts)
        raise ValueError(f"the parts are {seen}, but may differ only in their rows")
    format, axis = parts[0].format, parts[0].ndim - 2
    if any(q.shape[-2] % (format.block[0] or 1) for q in parts[:-1]):
        raise ValueError(f"{format.name} has blocks of {format.block[0]} rows, so only the last part may cut one")
    if format.two_level and format.block[0] != 1 and parts[0].global_scale is not None:
        raise ValueError(f"{format.name} cannot have a global scale for each row; join the matrices, and then quantize")
    for each in parts:
        each.check()
    if format.has_outer_scale and format.block[0] in (1, None):
        parts = [q.per_member(axis + 1) for q in parts]
    joined = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis), *parts)
    by_row = format_with(format.element, (1, None), format.scale_dtype) if format.per_tensor else format
    return dataclasses.replace(joined, format=by_row)
