"""Gated activations, and the rounding of their results for the next product."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats import blocks
from jaxq.formats.bits import INFINITY, infinity_to_nan, magnitude
from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.formats.primitives import Primitives
from jaxq.ops.experts.variants import ExpertVariant


def gated(
    gate: jax.Array,
    up: jax.Array,
    route_weight: jax.Array | None,
    variant: ExpertVariant,
    dtype: np.dtype,
    primitives: Primitives,
) -> list[jax.Array]:
    """The activation in f32, of inputs that are rounded to `dtype`, as `for_product` gives it."""
    gate, up = clamp(round_to(gate, dtype, primitives), round_to(up, dtype, primitives), variant.limit)
    hidden = gate / (1 + jnp.exp(-variant.slope * gate)) * (up + variant.offset if variant.offset else up)
    hidden = infinity_to_nan(hidden if route_weight is None else route_weight * hidden)
    return for_product(hidden if dtype == F32 else primitives.narrow(hidden, dtype), variant.act_format, primitives)


def for_product(x: jax.Array, format: Format | None, primitives: Primitives) -> list[jax.Array]:
    """Codes and scales for the FP8 tensor cores, or else values, which a power-of-two scale leaves exact."""
    if stays_packed(format):
        assert format
        return list(blocks.quantize(x, None, None, format, primitives))
    return [x if format is None else blocks.fake_quantize(x, None, None, format, x.dtype, primitives)]


def stays_packed(format: Format | None) -> bool:
    return format is not None and format.scale_dtype == F32


def round_to(x: jax.Array, dtype: np.dtype, primitives: Primitives) -> jax.Array:
    """In f32. What is not finite stays as it is."""
    wide = primitives.widen(x)
    if dtype in (x.dtype, F32):
        return wide
    return jnp.where(magnitude(wide) < INFINITY, primitives.widen(primitives.narrow(wide, dtype)), wide)


def clamp(gate: jax.Array, up: jax.Array, limit: float | None) -> tuple[jax.Array, jax.Array]:
    if limit is None:
        return gate, up
    # Not `minimum`, which drops NaN in Triton.
    return jnp.where(gate > limit, limit, gate), jnp.where(up > limit, limit, jnp.where(up < -limit, -limit, up))
