"""A random rotation that spreads a row's outliers over its coordinates, and the array of rows coded after it."""

import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.dtypes import F32
from jaxq.formats.typing import AnyArray


class Rotation(NamedTuple):
    """A random rotation of rows, which spreads their outliers over all coordinates before they are coded in 4 bits.

    It permutes a row, changes some of its signs, and then applies a Hadamard transform to each block. The block is the
    largest power of two that divides the width. Both operands of `rotated_linear` must have the same rotation.

    Attributes:
        permutation: int32 `[D]`.
        signs: int8 `[D]`, each 1 or -1.

    Example:
        ```python
        rotation = jaxq.Rotation.from_seed(32, seed=7)
        w = jaxq.quantize_rotated(jnp.ones((16, 32)), rotation)
        ```
    """

    permutation: AnyArray
    signs: AnyArray

    @classmethod
    def from_seed(cls, width: int, seed: int = 0) -> "Rotation":
        """Draws a rotation as NumPy arrays. A seed gives the same one on every machine, and in every release.

        Args:
            width: D, the length of a row, which must be even.
            seed: From 0 to `2**32 - 1`.
        """
        if not isinstance(width, numbers.Integral) or width < 2 or width % 2:
            raise ValueError(f"width is {width!r}, but two codes share a byte; pad the rows to an even length")
        if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**32:
            raise ValueError(f"seed is {seed!r}, but must be an integer from 0 to 2**32 - 1")
        random = np.random.RandomState(seed)  # Unlike a Generator's, its stream is frozen.
        return cls(random.permutation(width).astype(np.int32), 2 * random.randint(2, size=width, dtype=np.int8) - 1)


class RotatedArray(NamedTuple):
    """Rows that are stored as their lengths, and as 4-bit codes of their rotated directions.

    `quantize_rotated` makes one, `rotated_linear` multiplies by it, and `dequantize_rotated` gives its values. It is a
    pytree, and autodiff takes it for a constant.

    Attributes:
        codes: uint8 `[..., D / 2]`, with the even index in the low nibble. They index `lloyd_max(D)`.
        norms: f32 `[...]`, the length of each row.
        permutation: int32 `[D]`, of its `Rotation`.
        signs: int8 `[D]`, of its `Rotation`.
    """

    codes: AnyArray
    norms: AnyArray
    permutation: AnyArray
    signs: AnyArray

    @property
    def rotation(self) -> Rotation:
        """The rotation that the rows went through."""
        return Rotation(self.permutation, self.signs)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, `[..., D]`."""
        return *self.codes.shape[:-1], 2 * self.codes.shape[-1]

    @property
    def nbytes(self) -> int:
        """The bytes that the codes, the norms and the rotation take."""
        return sum(part.nbytes for part in self)


def hadamard_block(width: int) -> int:
    return width & -width


def within_row(permutation: jax.Array, width: int) -> jax.Array:
    """Entries out of range, which cannot be seen while tracing, read the last column and never another row."""
    return jnp.minimum(permutation.astype(jnp.uint32), width - 1).astype(jnp.int32)


def rotate(rows: jax.Array, rotation: Rotation) -> jax.Array:
    """Of f32 [rows, D]."""
    width = rows.shape[1]
    shuffled = rows[:, within_row(rotation.permutation, width)] * rotation.signs.astype(F32)[None]
    return hadamard_transform(shuffled) / hadamard_block(width) ** 0.5


def rotate_back(rows: jax.Array, rotation: Rotation) -> jax.Array:
    shuffled = hadamard_transform(rows) / hadamard_block(rows.shape[1]) ** 0.5 * rotation.signs.astype(F32)[None]
    return shuffled[:, jnp.argsort(rotation.permutation)]


def hadamard_transform(x: jax.Array) -> jax.Array:
    """Multiplies each block of [rows, D] by H, with H[i, j] = (-1)**popcount(i & j)."""
    rows, width = x.shape
    for level in range(hadamard_block(width).bit_length() - 1):
        low, high = jnp.unstack(x.reshape(rows, width >> (level + 1), 2, 1 << level), axis=2)
        x = jnp.stack([low + high, low - high], axis=2).reshape(rows, width)
    return x
