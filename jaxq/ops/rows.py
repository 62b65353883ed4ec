"""Ops take any leading axes, and most kernels a matrix."""

import math

import jax


def as_rows(array: jax.Array) -> jax.Array:
    """Unlike a reshape to -1, it takes an empty array."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
