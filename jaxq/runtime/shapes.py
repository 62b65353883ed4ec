"""Arrays in the shapes that kernels take: a matrix of rows, padded with zeros where they cannot mask."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp


def as_rows(array: jax.Array) -> jax.Array:
    """Unlike a reshape to -1, it takes an empty array."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def pad_to(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    if array.shape == tuple(shape):
        return array
    return jnp.pad(array, [(0, wanted - length) for wanted, length in zip(shape, array.shape, strict=True)])
