"""`fake_quantize`."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxq.formats.format import Format, get_format
from jaxq.ops import arguments
from jaxq.ops.dispatch import Target, target_for
from jaxq.ops.quantize import kernel_arguments, noise_for
from jaxq.ops.rows import as_rows
from jaxq.ops.sharded import Axes, over_shards
from jaxq.reference.gradients import straight_through


def fake_quantize(
    x: ArrayLike,
    format: str | Format,
    *,
    tile: Sequence[int] | None = None,
    key: jax.Array | None = None,
    scale: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`dequantize(quantize(x, format))` in one pass, with the gradient of the identity.

    Args:
        x: [..., K] in f32, f16 or bf16.
        format: A name or a `Format`.
        tile: For NVFP4, the (rows, columns) that share a global scale, with leading axes counted as rows.
            By default the whole tensor does.
        key: As for `quantize`.
        scale: As for `quantize`.
        axis_name: As for `quantize`.
        dtype: The result's type; by default x's.
        backend: "xla" or "triton"; by default the fastest.
    """
    format = get_format(format)
    x = arguments.quantizable(x, format)
    scale = arguments.scale("scale", scale, format)
    dtype = arguments.dtype("dtype", x.dtype if dtype is None else dtype)
    if tile is not None and scale is not None:
        raise ValueError("tile finds a scale for each tile, and scale fixes one for the tensor; pass only one of them")
    tile = None if tile is None else _checked_tile(tile, format)
    return fake_quantize_on(target_for("fake_quantize", backend, x), format, dtype, tile, axis_name, x, scale, key)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def fake_quantize_on(
    target: Target,
    format: Format,
    dtype: np.dtype[Any],
    tile: tuple[int, int] | None,
    axis_name: Hashable | None,
    x: jax.Array,
    scale: jax.Array | None,
    key: jax.Array | None,
) -> jax.Array:
    def shard(axes: Axes, x: jax.Array, scale: jax.Array | None, noise: jax.Array | None) -> jax.Array:
        if tile is None:
            matrix, outer, noise = kernel_arguments(target, axes, format, axis_name, x, scale, noise)
        else:
            axes.keep_blocks("x", x.shape, "*k", tile[1:])
            axes.keep_rows("x", x.shape, tile[0])
            matrix, outer, noise = as_rows(x), None, None if noise is None else as_rows(noise)
        return target.run("fake_quantize", matrix, outer, noise, format=format, dtype=dtype, tile=tile).reshape(x.shape)

    frozen = jax.lax.stop_gradient(x)
    rounded = over_shards(shard, "*k", x=(frozen, "*k"), scale=(scale, ""), noise=(noise_for(x, key), "*k"))
    return straight_through(rounded, x)


def _checked_tile(tile: Any, format: Format) -> tuple[int, int]:
    if not format.two_level:
        raise ValueError(f"tile sets the extent of a global scale, which {format.name} does not have; leave it out")
    is_pair = (
        isinstance(tile, Sequence)
        and len(tile) == 2
        and all(isinstance(side, int | np.integer) and side > 0 for side in tile)
    )
    if not is_pair or any(side % (size or 1) for side, size in zip(tile, format.block, strict=True)):
        raise ValueError(
            f"tile is {tile!r}, but must be (rows, columns), positive multiples of {format.name}'s block {format.block}"
        )
    return int(tile[0]), int(tile[1])
