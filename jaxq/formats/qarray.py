"""The quantized array."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxq.formats.dtypes import BF16, E8M0, F32
from jaxq.formats.format import Format, get_format

Index = int | slice | jax.Array | np.ndarray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QArray:
    """A quantized array: codes of few bits, with the scales that turn them into values.

    `quantize` makes one, `linear` multiplies by it, and `dequantize` gives its values. It is a pytree, so it passes
    through `jit`, `vmap` and `scan`, and autodiff takes it for a constant.

    Attributes:
        codes: FP8, or `uint8` that holds narrower codes from its low bits up: two of 4 bits in a byte, or four of 6
            bits in three.
        scales: One for each block, row-major, with the rank of `codes`. A stack of per-tensor arrays may have one for
            each member.
        global_scale: None, or f32 in the shape of some leading axes: a scalar, say, or one for each expert.
        format: What the codes and scales mean.
        source_dtype: The type that was quantized, and that `dequantize` returns by default.

    Example:
        ```python
        q = jaxq.quantize(jnp.ones((16, 32)), "nvfp4")
        assert (q.shape, q.codes.shape, q.scales.shape) == ((16, 32), (16, 16), (16, 2))
        first_rows = q[:8]
        ```
    """

    codes: jax.Array
    scales: jax.Array
    global_scale: jax.Array | None
    format: Format = dataclasses.field(metadata={"static": True})
    source_dtype: np.dtype = dataclasses.field(default=BF16, metadata={"static": True})

    @classmethod
    def from_parts(
        cls, codes: ArrayLike, scales: ArrayLike, format: str | Format, *, global_scale: ArrayLike | None = None
    ) -> Self:
        """Makes a `QArray` of codes and scales that come from elsewhere, and checks that they fit each other.

        Args:
            codes: `[..., K]` of FP8, or `uint8` with the packed codes: `[..., K / 2]` for 4 bits.
            scales: One for each block, row-major. E8M0 scales may be `uint8`, and a per-tensor scale a scalar.
            format: A name or a `Format`.
            global_scale: NVFP4's f32 scale, which multiplies: a scalar, or one for each index of some leading axes.

        Example:
            ```python
            codes, scales = jnp.zeros((4, 16), jnp.uint8), jnp.full((4, 1), 127, jnp.uint8)
            assert jaxq.QArray.from_parts(codes, scales, "mxfp4").shape == (4, 32)
            ```
        """
        format = get_format(format)
        for name, part in (("scales", scales), ("global_scale", global_scale)):
            if isinstance(part, np.ndarray) and part.dtype == np.float64:
                raise TypeError(f"{name} is float64, which JAX would narrow unchecked; convert it to float32")
        codes, scales = jnp.asarray(codes), jnp.asarray(scales)
        if format.scale_dtype == E8M0 and scales.dtype == jnp.uint8:
            scales = scales.view(E8M0)
        if format.per_tensor and scales.size == 1:
            scales = scales.reshape((1,) * codes.ndim)
        if format.per_tensor and scales.weak_type:
            scales = scales.astype(F32)
        if global_scale is not None:
            global_scale = jnp.asarray(global_scale, F32 if isinstance(global_scale, int | float) else None)
            while global_scale.shape[-1:] == (1,) and global_scale.shape != codes.shape[:-1][: global_scale.ndim]:
                global_scale = global_scale[..., 0]
        q = cls(codes, scales, global_scale, format)
        q.check()
        return q

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, which for packed formats is not that of `codes`."""
        return self.format.values_shape(self.codes.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.codes.ndim

    @property
    def dtype(self) -> np.dtype:
        """The type of the values, which is `source_dtype`."""
        return self.source_dtype

    @property
    def nbytes(self) -> int:
        """The bytes that the codes and all scales take."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Self:
        """Takes a part of any axes but the last, by integers, slices and at most one array of integers.

        Raises:
            IndexError: If that would cut a block.
        """
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) >= self.ndim:
            raise IndexError(f"a QArray of shape {self.shape} keeps its last axis whole; dequantize it first")
        arrays = [each for each in indices if not isinstance(each, slice) and np.ndim(each)]
        if len(arrays) > 1 or not all(map(_is_index, indices)):
            raise IndexError("a QArray takes integers, slices and at most one array of integers as indices")
        q = self
        for axis in reversed(range(len(indices))):
            q = q._indexed(axis, indices[axis])
        return q

    def __iter__(self) -> Iterator[Self]:
        """Iterates over the first axis."""
        return (self[index] for index in range(self.shape[0]))

    def per_member(self, axes: int = 1) -> Self:
        """Gives each member of a stack its own copy of a scale that they share, so that `scan` and `vmap` can slice it.

        Args:
            axes: How many leading axes are the stack's.
        """

        def repeated(part: jax.Array) -> jax.Array:
            missing = (1,) * (axes - part.ndim)
            return jnp.broadcast_to(part.reshape(part.shape + missing), self.shape[:axes] + part.shape[axes:])

        if not 0 < axes <= self.ndim - (1 if self.format.block[0] in (1, None) else 2):
            raise ValueError(f"{self.format.name} of shape {self.shape} has no {axes} axes of whole members")
        return jax.tree.map(repeated, self)

    def _indexed(self, axis: int, index: Index) -> Self:
        length, height = self.shape[axis], self.format.block[0] or 1
        if isinstance(index, int | np.integer) and not -length <= index < length:
            raise IndexError(f"index {index} is out of range for axis {axis} of shape {self.shape}")
        before = (slice(None),) * axis
        codes, blocks = self.codes[(*before, index)], index
        if height > 1 and axis == self.ndim - 2:
            start, stop, step = index.indices(length) if isinstance(index, slice) else (0, 0, None)
            if step != 1 or start % height or (stop % height and stop != length):
                raise IndexError(f"{self.format.name} has blocks of {height} rows; take a slice of whole ones")
            blocks = slice(start // height, -(-stop // height))
        if self.format.per_tensor and math.prod(self.scales.shape[axis:]) == 1:
            scales = self.scales.reshape(self.scales.shape[:axis] + (1,) * (codes.ndim - axis))
        else:
            scales = self.scales[(*before, blocks)]
        global_scale = self.global_scale
        if global_scale is not None and global_scale.ndim > axis:
            global_scale = global_scale[(*before, index)]
        return dataclasses.replace(self, codes=codes, scales=scales, global_scale=global_scale)

    def check(self) -> None:
        """Raises TypeError or ValueError unless the codes, the scales and the format fit each other.

        JAX rebuilds a pytree from any leaves, so the constructor checks nothing, and the ops call this.
        """
        name = self.format.name
        if self.codes.dtype != self.format.codes_dtype:
            raise TypeError(
                f"codes are {self.codes.dtype}, but {name} stores {self.format.codes_dtype}; view them as that"
            )
        if self.scales.dtype != self.format.scale_dtype:
            raise TypeError(
                f"scales are {self.scales.dtype}, but {name} stores {self.format.scale_dtype}; convert them"
            )
        if self.ndim == 0:
            raise ValueError("codes are a scalar; a QArray has at least one axis")
        if self.codes.shape[-1] % (size := self.format.codes_per_byte.denominator):
            raise ValueError(f"codes have shape {self.codes.shape}, but {name} stores rows in runs of {size} bytes")
        expected = self.format.scales_shape(self.shape)
        stacked = [self.shape[:axes] + expected[axes:] for axes in range(self.ndim)] if self.format.per_tensor else []
        if self.scales.shape not in (expected, *stacked):
            raise ValueError(
                f"scales have shape {self.scales.shape}, but {name} values of shape {self.shape} need {expected}"
            )
        if self.global_scale is None:
            return
        if self.global_scale.dtype != F32:
            raise TypeError(f"global_scale is {self.global_scale.dtype}; convert it to float32")
        if not self.format.two_level:
            raise ValueError(f"{name} has no global scale; leave global_scale out")
        if self.global_scale.shape != self.shape[:-1][: self.global_scale.ndim]:
            raise ValueError(
                f"global_scale has shape {self.global_scale.shape}; "
                f"it must be a scalar or match leading axes of {self.shape}"
            )


def _is_index(index: object) -> bool:
    if isinstance(index, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(index.dtype, np.integer)
    return type(index) in (int, slice)


Operand = jax.Array | QArray  # Of a product.
