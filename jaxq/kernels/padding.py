"""Zero padding, for the shapes that a kernel cannot mask."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def pad_to(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    if array.shape == tuple(shape):
        return array
    return jnp.pad(array, [(0, wanted - length) for wanted, length in zip(shape, array.shape, strict=True)])
