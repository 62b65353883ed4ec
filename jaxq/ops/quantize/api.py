"""The quantizers' public functions."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq.formats import blocks
from jaxq.formats.bits import INFINITY, magnitude, to_bits, unfolded
from jaxq.formats.format import Format, get_format
from jaxq.formats.minifloat import widen
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import QArray
from jaxq.formats.scales import fixed_scale
from jaxq.formats.sharding import units_of
from jaxq.ops.quantize import reference
from jaxq.ops.quantize.reference import parts
from jaxq.runtime import arguments
from jaxq.runtime.dispatch import Target, target_for
from jaxq.runtime.gradients import straight_through
from jaxq.runtime.padding import Extent
from jaxq.runtime.partitioning import Axes, over_shards, shared_maximum
from jaxq.runtime.shapes import as_rows


def quantize(
    x: ArrayLike,
    format: str | Format,
    *,
    scale: ArrayLike | None = None,
    key: jax.Array | None = None,
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> QArray:
    """Rounds an array to a narrow format, and packs its codes with their scales.

    Every back end gives the same bits. There is no gradient; `fake_quantize` has one.

    Args:
        x: `[..., K]` in f32, f16 or bf16. The blocks that share a scale run along the last axis, or the last two.
        format: One of `format_names()`, or a `Format`.
        scale: Fixes the scale of a per-tensor format, or NVFP4's global scale. Values beyond its range saturate.
        key: A random key, to round stochastically. Without one, values round to the nearest, and ties to even.
        axis_name: The `shard_map` or `vmap` axes over which x is split. Their parts then agree on a tensor-wide scale.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        A `QArray` of x's shape.

    Example:
        ```python
        q = jaxq.quantize(jnp.ones((8, 32)), "nvfp4")
        assert q.codes.shape == (8, 16)  # Two codes to a byte.
        ```
    """
    format = get_format(format)
    x = arguments.quantizable(x, format)
    scale = arguments.scale("scale", scale, format)
    target = target_for("quantize", backend, x).on_padded_rows()
    return quantize_on(target, format, axis_name, x, scale, key, target.extent)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def quantize_on(
    target: Target,
    format: Format,
    axis_name: Hashable | None,
    x: jax.Array,
    scale: jax.Array | None,
    key: jax.Array | None,
    extent: Extent | None = None,
) -> QArray:
    def shard(
        axes: Axes, x: jax.Array, scale: jax.Array | None, noise: jax.Array | None
    ) -> tuple[jax.Array | None, ...]:
        matrix, outer, noise = _kernel_arguments(target, axes, format, axis_name, x, scale, noise, extent)
        codes, scales = target.run(reference.quantize, matrix, outer, noise, extent, format=format)
        scales = scales if outer is None or format.two_level else outer  # Which every shard is known to have.
        return (
            codes.reshape(*x.shape[:-1], codes.shape[-1]),
            lax.bitcast_convert_type(scales, format.scale_dtype).reshape(format.scales_shape(x.shape)),
            outer.reshape(()) if outer is not None and format.two_level else None,
        )

    results = "*k", "" if format.per_tensor else "*k" if format.block[1] else "*_", ""
    codes, scales, global_scale = over_shards(
        shard, results, target, x=(lax.stop_gradient(x), "*k"), scale=(scale, ""), noise=(_noise_for(x, key), "*k")
    )
    return QArray(codes, scales, global_scale, format, x.dtype)


def _noise_for(x: jax.Array, key: jax.Array | None) -> jax.Array | None:
    """Random bits, which do not depend on how x is split."""
    if key is None:
        return None
    sharding = jax.typeof(x).sharding
    return to_bits(jax.random.bits(key, x.shape, jnp.uint32, out_sharding=sharding if any(sharding.spec) else None))


def _kernel_arguments(
    target: Target,
    axes: Axes,
    format: Format,
    axis_name: Hashable | None,
    x: jax.Array,
    scale: jax.Array | None,
    noise: jax.Array | None,
    extent: Extent | None,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """A shard of x with at least two axes, any scale that it cannot find in its blocks, and its random bits."""
    axes.keep_blocks("x", x.shape, "*k", units_of(format))
    x, outer = jnp.atleast_2d(x), None
    if scale is not None:
        outer = fixed_scale(scale).reshape((1,) * x.ndim)
    elif format.has_outer_scale:  # The largest amax has the largest scale.
        outer = shared_maximum(target.run(reference.outer_scale, x, extent, format=format), axis_name, axes("*k"))
    elif format.block[1] is None and axes("k"):
        outer = shared_maximum(blocks.outer_scale(x, format, PORTABLE), axes("k"))
    return x, outer, None if noise is None else noise.reshape(x.shape)


def dequantize(q: QArray, dtype: DTypeLike | None = None, *, backend: str | None = None) -> jax.Array:
    """Decodes a `QArray` to floating point.

    Each value is `code * (scale * global_scale)` in f32, and is then rounded to `dtype`, saturating.

    Args:
        q: What to decode.
        dtype: f32, f16 or bf16. By default the type that was quantized or, after `from_parts`, bf16.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        An array of q's shape.

    Example:
        ```python
        values = jaxq.dequantize(jaxq.quantize(jnp.ones((8, 32)), "nvfp4"), jnp.bfloat16)
        ```
    """
    q = arguments.qarray("q", q)
    dtype = arguments.dtype("dtype", q.source_dtype if dtype is None else dtype)
    return _dequantize(target_for("dequantize", backend, q), dtype, q)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _dequantize(target: Target, dtype: np.dtype, q: QArray) -> jax.Array:
    def shard(_: Axes, q: QArray) -> jax.Array:
        return target.run(reference.dequantize, *parts(q), format=q.format, dtype=dtype).reshape(q.shape)

    return over_shards(shard, "*", target, q=(lax.stop_gradient(q), "*"))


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
    """Rounds an array to a format's values but leaves it wide, to measure a format or to train for it.

    It is `dequantize(quantize(x, format))` in one pass. The gradient passes straight through the rounding.

    Args:
        x: `[..., K]` in f32, f16 or bf16.
        format: One of `format_names()`, or a `Format`.
        tile: For NVFP4, the `(rows, columns)` that share a global scale, with leading axes counted as rows. By default
            the whole tensor shares one.
        key: As for `quantize`.
        scale: As for `quantize`.
        axis_name: As for `quantize`.
        dtype: The result's type; by default x's.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        An array of x's shape.

    Example:
        ```python
        x = jnp.linspace(-1, 1, 64)
        error = jaxq.fake_quantize(x, "mxfp4") - x
        ```
    """
    format = get_format(format)
    x = arguments.quantizable(x, format)
    scale = arguments.scale("scale", scale, format)
    dtype = arguments.dtype("dtype", x.dtype if dtype is None else dtype)
    if tile is not None and scale is not None:
        raise ValueError("tile finds a scale for each tile, and scale fixes one for the tensor; pass only one of them")
    tile = None if tile is None else _checked_tile(tile, format)
    target = target_for("fake_quantize", backend, x).on_padded_rows()
    return fake_quantize_on(target, format, dtype, tile, axis_name, x, scale, key)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def fake_quantize_on(
    target: Target,
    format: Format,
    dtype: np.dtype,
    tile: tuple[int, int] | None,
    axis_name: Hashable | None,
    x: jax.Array,
    scale: jax.Array | None,
    key: jax.Array | None,
) -> jax.Array:
    def shard(axes: Axes, x: jax.Array, scale: jax.Array | None, noise: jax.Array | None) -> jax.Array:
        if tile is None:
            matrix, outer, noise = _kernel_arguments(target, axes, format, axis_name, x, scale, noise, target.extent)
        else:
            axes.keep_blocks("x", x.shape, "*k", tile[1:])
            axes.keep_rows("x", x.shape, tile[0])
            matrix, outer, noise = as_rows(x), None, None if noise is None else as_rows(noise)
        operands = matrix, outer, noise, target.extent
        return target.run(reference.fake_quantize, *operands, format=format, dtype=dtype, tile=tile).reshape(x.shape)

    frozen = jax.lax.stop_gradient(x)
    rounded = over_shards(shard, "*k", target, x=(frozen, "*k"), scale=(scale, ""), noise=(_noise_for(x, key), "*k"))
    return straight_through(rounded, x)


def _checked_tile(tile: Sequence[int], format: Format) -> tuple[int, int]:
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


def amax(x: ArrayLike, *, backend: str | None = None) -> jax.Array:
    """Finds the largest magnitude in an array, from which a scale is chosen. It has no gradient.

    Args:
        x: Of any shape, in f32, f16 or bf16.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        An f32 scalar: NaN if x holds one, and 0 if x is empty.

    Example:
        ```python
        assert jaxq.amax(jnp.array([1.0, -3.0])) == 3
        ```
    """
    x = arguments.array("x", x, min_ndim=0)
    return _amax(target_for("amax", backend, x).on_padded_rows(), x)


@functools.partial(jax.jit, static_argnums=0)
def _amax(target: Target, x: jax.Array) -> jax.Array:
    def shard(axes: Axes, x: jax.Array) -> jax.Array:
        return shared_maximum(target.run(reference.amax, jnp.atleast_2d(x), target.extent).reshape(()), axes("*"))

    return over_shards(shard, "", target, x=(lax.stop_gradient(x), "*"))


def lossless_twin(
    w: ArrayLike, format: str | Format = "fp8_32x32", *, backend: str | None = None
) -> tuple[QArray, jax.Array]:
    """Packs a weight that was once quantized and has since been widened, and tells whether that loses nothing.

    A product with an FP8 twin reads half the bytes of bf16. Its codes and scales need not be the original ones.

    Args:
        w: `[..., N, K]` in f32, f16 or bf16.
        format: The one that w may have had.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        `quantize(w, format)`, and a boolean scalar: whether that decodes to w itself. With NaN or infinity it is False.

    Example:
        ```python
        twin, is_exact = jaxq.lossless_twin(jnp.full((32, 32), 1.5, jnp.bfloat16))
        assert is_exact
        ```
    """
    q = quantize(w, format, backend=backend)
    return q, _equal(unfolded(jnp.asarray(w)), dequantize(q, backend=backend))


@jax.jit
def _equal(w: jax.Array, decoded: jax.Array) -> jax.Array:
    """On bits, since a CPU would count subnormals as zero."""
    return jnp.all((to_bits(widen(w)) == to_bits(widen(decoded))) & (magnitude(widen(w)) < INFINITY))
