"""Gives each block the scale with the least squared error."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.calibration.grid import Grid, best
from jaxq.formats import blocks


def search(w: jax.Array, grid: Grid) -> jax.Array:
    """The number of each block's best candidate."""
    values, multipliers = blocks.split(w, grid.format.block), jnp.expand_dims(grid.multipliers, blocks.WITHIN_BLOCK)

    def loss(multiplier: jax.Array) -> jax.Array:
        errors = (grid.rounded(values, multiplier) - values) / multipliers[0]  # So that their squares fit f32.
        squares = jnp.square(errors).sum(blocks.WITHIN_BLOCK)
        return squares.sum(keepdims=True) if grid.format.per_tensor else squares

    return best(lax.map(loss, multipliers))
