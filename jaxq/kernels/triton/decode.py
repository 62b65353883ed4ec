"""A product's operand, a tile at a time: codes become 16-bit values, exactly, in registers.

Triton puts interleaved values in the wrong order when they feed a dot. So with 4-bit codes, each operand comes in two
"phases", its even and its odd columns, and each phase has a dot of its own.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxq.formats import blocks, nibbles, scales
from jaxq.formats.format import BF16, E2M1, F32, Format
from jaxq.formats.qarray import QArray
from jaxq.kernels.device import Device
from jaxq.kernels.operands import as_matrix, block_scales
from jaxq.kernels.triton import ptx
from jaxq.kernels.triton.launch import inside, load
from jaxq.reference.linear import Operand


@dataclasses.dataclass(frozen=True)
class Source:
    """An operand as rows. A scale is applied as late as it can be, and never where it would round.

    Attributes:
        arrays: Floating point or codes, [rows, K / phases]: one for each phase, or one of 4-bit codes for both.
        phases: 1 or 2.
        block_scales: Those that change along K. E8M0 and E4M3 ones go into the values, since bf16 holds the product.
            f32 ones multiply each step's sum.
        row_scales: Those that do not, which multiply the whole sum: [1] or [rows].
        format: That of a QArray.
    """

    arrays: tuple[jax.Array, ...]
    phases: int
    block_scales: jax.Array | None
    row_scales: jax.Array | None
    format: Format | None

    @classmethod
    def of(cls, operand: Operand, phases: int) -> "Source":
        values, row_scales = as_matrix(operand)
        format = operand.format if isinstance(operand, QArray) else None
        is_whole = phases == (format.codes_per_byte if format else 1)
        arrays = (values,) if is_whole else (values[:, 0::2], values[:, 1::2])
        return cls(arrays, phases, block_scales(operand), row_scales, format)

    @property
    def rows(self) -> int:
        return len(self.arrays[0])

    @property
    def block_width(self) -> int | None:
        return self.format.block[1] if self.format else None

    @property
    def scales_each_step(self) -> bool:
        return self.block_scales is not None and self.block_scales.dtype == F32

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of a decoded tile."""
        is_decoded = len(self.arrays) < self.phases or (self.block_scales is not None and not self.scales_each_step)
        return BF16 if is_decoded else self.arrays[0].dtype

    def tiles(
        self, refs: Sequence[Any], index: jax.Array, step: jax.Array, depth: int, device: Device
    ) -> tuple[list[jax.Array], jax.Array | None]:
        """Each phase's values for `depth` of K, and the scale of each row's sum over them.

        `refs` are a block of rows of each array, and then all the block scales.
        """
        *array_refs, scales_ref = refs
        shape = refs[0].shape[0], depth // self.phases
        mask = inside(shape, (index, step), self.arrays[0].shape)
        tiles = [load(ref.at[:, pl.ds(step * shape[1], shape[1])], mask) for ref in array_refs]
        if self.format is None or self.block_width is None:
            return tiles, None
        if self.format.element == E2M1:
            tiles = [_nibble_values(tiles[0], shift, device) for shift in (0, 4)]
        stored = self._scales(scales_ref, index, step, shape[0], depth)
        factors = scales.multiplier(stored, None, self.format, ptx.primitives_for(device))
        if self.scales_each_step:
            return tiles, factors

        def scaled(tile: jax.Array, width: int) -> jax.Array:
            split = blocks.split(tile if tile.dtype == BF16 else tile.astype(F32), (1, width))
            product = split * jnp.expand_dims(factors.astype(split.dtype), blocks.WITHIN_BLOCK)
            return blocks.join(product.astype(BF16), shape)

        return [scaled(tile, self.block_width // self.phases) for tile in tiles], None

    def _scales(self, ref: Any, index: jax.Array, step: jax.Array, rows: int, depth: int) -> jax.Array:
        """[rows] for a scale of the step's sum, else [rows, blocks]. Past an edge, any will do."""
        assert self.format is not None
        height, width = self.format.block[0] or 1, self.format.block[1] or 1
        row = index * rows + jnp.arange(rows, dtype=jnp.int32)
        row = lax.div(jnp.minimum(row, self.rows - 1) if self.rows % rows else row, np.int32(height))
        if self.scales_each_step:
            return ref[row, lax.div(step * depth, np.int32(width))]
        across = depth // width
        column = step * across + jnp.arange(across, dtype=jnp.int32)
        column = jnp.minimum(column, ref.shape[1] - 1) if ref.shape[1] % across else column
        return ref[row[:, None], column[None, :]]


def _nibble_values(packed: jax.Array, shift: int, device: Device) -> jax.Array:
    if device.interprets:
        return nibbles.decode_e2m1((packed.astype(jnp.int32) >> shift) & 15).astype(BF16)
    return ptx.decode_e2m1(packed, shift)
