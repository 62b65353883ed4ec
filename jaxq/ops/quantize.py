"""`quantize`."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq.formats.bits import from_bits, to_bits
from jaxq.formats.format import Format, get_format
from jaxq.formats.qarray import QArray
from jaxq.formats.scales import fixed_scale
from jaxq.ops import arguments
from jaxq.ops.dispatch import Target, target_for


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
    matrix, outer, noise = kernel_arguments(target, lax.stop_gradient(x), format, scale, key, axis_name)
    codes, scales = target.run("quantize", matrix, outer, noise, format=format)
    return QArray(
        codes.reshape(*x.shape[:-1], codes.shape[-1]),
        lax.bitcast_convert_type(scales, format.scale_dtype).reshape(format.scales_shape(x.shape)),
        outer.reshape(()) if outer is not None and format.two_level else None,
        format,
        x.dtype,
    )


def kernel_arguments(
    target: Target,
    x: jax.Array,
    format: Format,
    scale: jax.Array | None,
    key: jax.Array | None,
    axis_name: Hashable | None,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """x with at least two axes, its tensor-wide scale if the format has one, and its random bits."""
    x = jnp.atleast_2d(x)
    outer = None
    if scale is not None:
        outer = fixed_scale(scale).reshape((1,) * x.ndim)
    elif format.has_outer_scale:
        outer = target.run("outer_scale", x, format=format)
        if axis_name is not None:  # The largest amax has the largest scale.
            outer = from_bits(lax.pmax(to_bits(outer), axis_name))
    return x, outer, None if key is None else to_bits(jax.random.bits(key, x.shape, jnp.uint32))
