"""What an expert layer computes between its products, in f32 and on a tile. Each is a `Step` but for its options."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats import scales
from jaxq.formats.bits import from_bits
from jaxq.formats.primitives import Primitives
from jaxq.ops.experts.activation import clamp
from jaxq.ops.experts.variants import ExpertVariant
from jaxq.ops.matmul.ragged.reference import Prepared, Step
from jaxq.training.fused.producers import swiglu, swiglu_gradients


def activation(
    primitives: Primitives,
    gate: jax.Array,
    up: jax.Array,
    factors: jax.Array,
    *,
    variant: ExpertVariant,
    weighs: tuple[bool, ...],
) -> Prepared:
    """Once for each of `weighs`, which says whether the routing weights multiply it."""
    gate, up = clamp(primitives.widen(gate), primitives.widen(up), variant.limit)
    (hidden,) = swiglu(gate, _shifted(up, variant), variant.slope)
    return Prepared([hidden * factors if each else hidden for each in weighs])


def activation_gradient(
    primitives: Primitives,
    gate: jax.Array,
    up: jax.Array,
    g: jax.Array,
    factors: jax.Array,
    *,
    variant: ExpertVariant,
    has_biases: bool,
) -> Prepared:
    """Given that of the weighted activation: those of gate and up, of the routing weights, and of any biases."""
    wide, g = (primitives.widen(gate), primitives.widen(up)), primitives.widen(g)
    gate, up = clamp(*wide, variant.limit)
    operands = gate, _shifted(up, variant), variant.slope
    (hidden,), gradients = swiglu(*operands), swiglu_gradients(g * factors, *operands)
    if variant.limit is not None:
        is_clamped = wide[0] > variant.limit, abs(wide[1]) > variant.limit
        gradients = [jnp.where(flag, np.float32(0), each) for flag, each in zip(is_clamped, gradients, strict=True)]
    of_biases = [each.sum(0, keepdims=True) for each in gradients if has_biases]
    return Prepared(gradients, [(g * hidden).sum(1, keepdims=True)], of_biases)


def amaxes(primitives: Primitives, *inputs: jax.Array, step: Step) -> Prepared:
    """Those of each row and column of another step's matrices."""
    matrices = list(map(primitives.widen, step(primitives, *inputs).matrices))
    return Prepared([], *([from_bits(scales.amax(each, (axis,))) for each in matrices] for axis in (1, 0)))


def _shifted(up: jax.Array, variant: ExpertVariant) -> jax.Array:
    return up + variant.offset if variant.offset else up
