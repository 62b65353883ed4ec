"""Gated activations, and the rounding of their results for the next product."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats import blocks
from jaxq.formats.bits import INFINITY, infinity_to_nan, magnitude
from jaxq.formats.format import BF16, F32, Format
from jaxq.formats.primitives import PORTABLE, Primitives
from jaxq.reference.variants import VARIANTS, ExpertVariant


def swiglu_qdq(
    gate: jax.Array,
    up: jax.Array,
    route_weight: jax.Array | None,
    *,
    limit: float | None,
    primitives: Primitives = PORTABLE,
) -> jax.Array:
    """[rows, width] twice and f32 [rows, 1] to bf16 [rows, width], in DeepSeek's order of operations."""
    return gated(gate, up, route_weight, VARIANTS["deepseek_v41"]._replace(limit=limit), BF16, primitives)[0]


def gated(
    gate: jax.Array,
    up: jax.Array,
    route_weight: jax.Array | None,
    variant: ExpertVariant,
    dtype: np.dtype[Any],
    primitives: Primitives,
) -> list[jax.Array]:
    """The activation in f32, of inputs that are rounded to `dtype`, as `for_product` gives it."""
    gate, up = _clamp(round_to(gate, dtype, primitives), round_to(up, dtype, primitives), variant.limit)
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


def smooth_gated(gate: jax.Array, up: jax.Array, route_weight: jax.Array | None, variant: ExpertVariant) -> jax.Array:
    """The same without rounding, and in a form whose derivative does not overflow."""
    gate, up = _clamp(gate.astype(F32), up.astype(F32), variant.limit)
    hidden = gate * jax.nn.sigmoid(variant.slope * gate) * (up + variant.offset)
    return hidden if route_weight is None else route_weight * hidden


def round_to(x: jax.Array, dtype: np.dtype[Any], primitives: Primitives) -> jax.Array:
    """In f32. What is not finite stays as it is."""
    wide = primitives.widen(x)
    if dtype in (x.dtype, F32):
        return wide
    return jnp.where(magnitude(wide) < INFINITY, primitives.widen(primitives.narrow(wide, dtype)), wide)


def _clamp(gate: jax.Array, up: jax.Array, limit: float | None) -> tuple[jax.Array, jax.Array]:
    if limit is None:
        return gate, up
    # Not `minimum`, which drops NaN in Triton.
    return jnp.where(gate > limit, limit, gate), jnp.where(up > limit, limit, jnp.where(up < -limit, -limit, up))
