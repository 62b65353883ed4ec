"""A softmax that takes its keys in parts, in jax.numpy on tiles. Scores are in base 2."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.bits import BIAS, FRACTION_BITS, to_bits
from jaxq.formats.dtypes import F32
from jaxq.formats.typing import PyTree

LOG2_E = np.float32(np.log2(np.e))
NO_TOP = np.float32(-1e38)  # Before any key. Infinity less itself would be NaN.
HEADROOM = 14  # f16 operands reach 2**14, so that small ones keep their bits.
_LEAST_EXPONENT = -64  # Below this, the total of the weights could overflow.


class Partial(NamedTuple):
    """Of some keys, each with the weight `exp2(score - top)`. The last axis is the queries'.

    Attributes:
        top: [parts, queries].
        total: [parts, any, queries], whose sum is that of the weights.
        sums: [parts, width, queries], of the weighted values.
    """

    top: PyTree
    total: PyTree
    sums: PyTree


def exponent(x: jax.Array) -> jax.Array:
    """`floor(log2(x))` of a positive f32."""
    return (to_bits(x) >> FRACTION_BITS) - BIAS


def advance(before: Partial, scores: jax.Array, value_scales: jax.Array | None) -> tuple[Partial, jax.Array]:
    """Takes scores [parts, tokens, queries]. Returns what their codes must be multiplied by, and added to the sums.

    Those factors are the weights times the values' scales. The top is chosen to put the largest near 2**HEADROOM.
    """
    sizes = scores
    if value_scales is not None:
        sizes += (jnp.maximum(exponent(value_scales), _LEAST_EXPONENT) - HEADROOM).astype(F32)
    top = jnp.maximum(before.top, sizes.max(1))
    decay, weights = jnp.exp2(before.top - top)[:, None], jnp.exp2(scores - top[:, None])
    total = before.total * decay + weights.reshape(len(top), -1, *before.total.shape[1:]).sum(1)
    return Partial(top, total, before.sums * decay), weights if value_scales is None else weights * value_scales


def aligned(parts: Partial) -> Partial:
    """With one top and one total. The parts' sums can now be added."""
    top = parts.top.max(0)[None]
    decay = jnp.exp2(parts.top - top)[:, None]
    return Partial(top, (parts.total * decay).sum((0, 1))[None, None], parts.sums * decay)


def finish(parts: Partial, sink: jax.Array | None) -> jax.Array:
    """[width, queries], with zeros for a query that had no key."""
    top, total, sums = aligned(parts)
    total = total[0] if sink is None else total[0] + jnp.exp2(sink.astype(F32) * LOG2_E - top)
    return sums.sum(0) / jnp.where(total == 0, 1, total)
