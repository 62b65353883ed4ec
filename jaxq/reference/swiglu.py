"""DeepSeek V4.1's clamped SwiGLU, requantized for the next product."""

import jax
import jax.numpy as jnp

from jaxq.formats import blocks
from jaxq.formats.bits import INFINITY, infinity_to_nan, magnitude
from jaxq.formats.format import ACTIVATION_FORMAT, BF16, F32
from jaxq.formats.primitives import PORTABLE, Primitives


def swiglu_qdq(
    gate: jax.Array,
    up: jax.Array,
    route_weight: jax.Array | None,
    *,
    limit: float | None,
    primitives: Primitives = PORTABLE,
) -> jax.Array:
    """[rows, width] twice and f32 [rows, 1] to bf16 [rows, width], in DeepSeek's order of operations."""
    gate, up = _clamp(_round_to_bf16(gate, primitives), _round_to_bf16(up, primitives), limit)
    hidden = gate / (1 + jnp.exp(-gate)) * up
    if route_weight is not None:
        hidden = route_weight * hidden
    hidden = primitives.narrow(infinity_to_nan(hidden), BF16)
    return blocks.fake_quantize(hidden, None, None, ACTIVATION_FORMAT, BF16, primitives)


def smooth_swiglu(gate: jax.Array, up: jax.Array, route_weight: jax.Array | None, limit: float | None) -> jax.Array:
    """The same without rounding, and in a form whose derivative does not overflow."""
    gate, up = _clamp(gate.astype(F32), up.astype(F32), limit)
    hidden = jax.nn.silu(gate) * up
    return hidden if route_weight is None else route_weight * hidden


def _round_to_bf16(x: jax.Array, primitives: Primitives) -> jax.Array:
    wide = primitives.widen(x)
    if x.dtype == BF16:
        return wide
    return jnp.where(magnitude(wide) < INFINITY, primitives.widen(primitives.narrow(wide, BF16)), wide)


def _clamp(gate: jax.Array, up: jax.Array, limit: float | None) -> tuple[jax.Array, jax.Array]:
    if limit is None:
        return gate, up
    # Not `minimum`, which drops NaN in Triton.
    return jnp.where(gate > limit, limit, gate), jnp.where(up > limit, limit, jnp.where(up < -limit, -limit, up))
