"""`quantize`."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq.formats import blocks
from jaxq.formats.bits import to_bits
from jaxq.formats.format import Format, get_format
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import QArray
from jaxq.formats.scales import fixed_scale
from jaxq.formats.sharding import units_of
from jaxq.ops import arguments
from jaxq.ops.dispatch import Target, target_for
from jaxq.ops.sharded import Axes, over_shards, shared_maximum


def quantize(
    x: ArrayLike,
    format: str | Format,
    *,
    scale: ArrayLike | None = None,
    key: jax.Array | None = None,
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> QArray:
    """Rounds an f32, f16 or bf16 array to a format, with the same bits on every back end.

    Args:
        x: [..., K]. Blocks run along the last axis, or the last two.
        format: A name or a `Format`.
        scale: A fixed per-tensor scale or, for NVFP4, global scale. Values beyond its range saturate.
        key: A PRNG key, to round stochastically and not to nearest even.
        axis_name: The `shard_map` or `vmap` axes over which the tensor-wide amax is shared.
        backend: "xla" or "triton"; by default the fastest.
    """
    format = get_format(format)
    x = arguments.quantizable(x, format)
    scale = arguments.scale("scale", scale, format)
    return quantize_on(target_for("quantize", backend, x), format, axis_name, x, scale, key)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def quantize_on(
    target: Target,
    format: Format,
    axis_name: Hashable | None,
    x: jax.Array,
    scale: jax.Array | None,
    key: jax.Array | None,
) -> QArray:
    def shard(axes: Axes, x: jax.Array, scale: jax.Array | None, noise: jax.Array | None) -> tuple[Any, ...]:
        matrix, outer, noise = kernel_arguments(target, axes, format, axis_name, x, scale, noise)
        codes, scales = target.run("quantize", matrix, outer, noise, format=format)
        scales = scales if outer is None or format.two_level else outer  # Which every shard is known to have.
        return (
            codes.reshape(*x.shape[:-1], codes.shape[-1]),
            lax.bitcast_convert_type(scales, format.scale_dtype).reshape(format.scales_shape(x.shape)),
            outer.reshape(()) if outer is not None and format.two_level else None,
        )

    results = "*k", "" if format.per_tensor else "*k" if format.block[1] else "*_", ""
    codes, scales, global_scale = over_shards(
        shard, results, x=(lax.stop_gradient(x), "*k"), scale=(scale, ""), noise=(noise_for(x, key), "*k")
    )
    return QArray(codes, scales, global_scale, format, x.dtype)


def noise_for(x: jax.Array, key: jax.Array | None) -> jax.Array | None:
    """Random bits, which do not depend on how x is split."""
    if key is None:
        return None
    sharding = jax.typeof(x).sharding
    return to_bits(jax.random.bits(key, x.shape, jnp.uint32, out_sharding=sharding if any(sharding.spec) else None))


def kernel_arguments(
    target: Target,
    axes: Axes,
    format: Format,
    axis_name: Hashable | None,
    x: jax.Array,
    scale: jax.Array | None,
    noise: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """A shard of x with at least two axes, any scale that it cannot find in its blocks, and its random bits."""
    axes.keep_blocks("x", x.shape, "*k", units_of(format))
    x, outer = jnp.atleast_2d(x), None
    if scale is not None:
        outer = fixed_scale(scale).reshape((1,) * x.ndim)
    elif format.has_outer_scale:  # The largest amax has the largest scale.
        outer = shared_maximum(target.run("outer_scale", x, format=format), axis_name, axes("*k"))
    elif format.block[1] is None and axes("k"):
        outer = shared_maximum(blocks.outer_scale(x, format, PORTABLE), axes("k"))
    return x, outer, None if noise is None else noise.reshape(x.shape)
