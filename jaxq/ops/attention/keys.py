"""What a head's keys have in common, as a sample shows it. Their cast to FP8 takes that out."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.formats.bits import up_to_a_power_of_two
from jaxq.formats.dtypes import E4M3, largest
from jaxq.formats.minifloat import widen

_SAMPLE = 128
_ROOM = 8  # Keys of up to so many times the usual size share a scale, which spares the kernel a product for each score.


def centre_and_least_scale(k: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As `Operands` has them. A key is weighted by the inverse of its size, so that a large one moves neither.

    In the centre, the smallest quarter all count alike, or one key that lacked the others' bias would outweigh them.
    """
    places = jnp.arange(_SAMPLE, dtype=lengths.dtype)[None] * lengths[:, None] // _SAMPLE
    sample = widen(jax.vmap(lambda keys, places: keys.at[places].get(mode="clip"))(k, places))
    sizes = _sizes(sample)
    ranks = (sizes[:, None] < sizes[:, :, None]).sum(2, jnp.int32)
    quartile = jnp.where(ranks <= _SAMPLE // 4, sizes, 0).max(1, keepdims=True)
    centre = _mean(sample, jnp.where(sizes > 0, jnp.maximum(sizes, quartile), 0))
    sizes = _sizes(sample - centre[:, None])
    return centre, up_to_a_power_of_two(_mean(sizes, sizes) * (_ROOM / largest(E4M3)))


def _sizes(sample: jax.Array) -> jax.Array:
    """Zero for a key that is not finite."""
    return jnp.where(lax.is_finite(sample).all(-1, keepdims=True), abs(sample).max(-1, keepdims=True), 0)


def _mean(values: jax.Array, sizes: jax.Array) -> jax.Array:
    counts = sizes > 2.0**-100
    weights = jnp.where(counts, 1 / sizes, 0).sum(1)
    return jnp.where(weights > 0, jnp.where(counts, values / sizes, 0).sum(1) / weights, 0)
