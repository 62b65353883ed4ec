"""The 128x4 scale layout that Blackwell's tensor cores, flashinfer and cuBLAS read."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxq.formats.bits import unfolded


def swizzle_scales(scales: ArrayLike) -> jax.Array:
    """Rearranges a `QArray`'s scales into the 128x4 layout, which cuBLAS and flashinfer read on Blackwell.

    jaxq's own ops take scales as they are, so this is only for handing them to another library.

    Args:
        scales: `[..., rows, columns]` of a one-byte type: E8M0, E4M3 or `uint8`.

    Returns:
        `[..., bytes]` of the same type, padded with zero bytes to whole tiles of 128 rows and 4 columns.

    Example:
        ```python
        q = jaxq.quantize(jnp.ones((16, 32)), "nvfp4")
        assert jaxq.swizzle_scales(q.scales).shape == (512,)
        ```
    """
    scales = _one_byte(scales)
    if scales.ndim < 2:
        raise ValueError(f"scales have shape {scales.shape}; the 128x4 layout needs rows and columns")
    *leading, rows, columns = scales.shape
    padded = jnp.pad(scales.view(jnp.uint8), [(0, 0)] * len(leading) + [(0, -rows % 128), (0, -columns % 4)])
    down, across = _tiles(rows, columns)
    tiles = padded.reshape(*leading, down, 4, 32, across, 4).swapaxes(-4, -2)
    return tiles.reshape(*leading, down * across * 512).view(scales.dtype)


def unswizzle_scales(swizzled: ArrayLike, rows: int, columns: int) -> jax.Array:
    """Rearranges scales from the 128x4 layout into the row-major order that a `QArray` has.

    Args:
        swizzled: `[..., bytes]` of a one-byte type, as `swizzle_scales` gives them.
        rows: The number of rows of scales, without the padding.
        columns: The number of scales in a row, without the padding.

    Returns:
        `[..., rows, columns]`.

    Example:
        ```python
        scales = jaxq.unswizzle_scales(jnp.zeros(512, jnp.uint8), 16, 2)  # [16, 2]
        ```
    """
    swizzled = _one_byte(swizzled)
    down, across = _tiles(rows, columns)
    if min(rows, columns) < 0 or swizzled.shape[-1:] != (down * across * 512,):
        raise ValueError(
            f"got shape {swizzled.shape}, but {rows}x{columns} scales take {down * across * 512} bytes on the last axis"
        )
    leading = swizzled.shape[:-1]
    tiles = swizzled.view(jnp.uint8).reshape(*leading, down, across, 32, 4, 4).swapaxes(-4, -2)
    return tiles.reshape(*leading, down * 128, across * 4)[..., :rows, :columns].view(swizzled.dtype)


def _tiles(rows: int, columns: int) -> tuple[int, int]:
    return -(-rows // 128), -(-columns // 4)


def _one_byte(scales: ArrayLike) -> jax.Array:
    scales = jnp.asarray(scales)
    if scales.dtype.itemsize != 1:
        raise TypeError(f"scales are {scales.dtype}; the 128x4 layout holds one-byte scales: E8M0, E4M3 or uint8")
    return unfolded(scales)
