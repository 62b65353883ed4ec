"""A product's operand, a tile at a time: codes become 16-bit values, exactly, in registers.

Triton puts interleaved values in the wrong order when they feed a dot. So with 4-bit codes, each operand comes in two
"phases", its even and its odd columns, and each phase has a dot of its own.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import blocks, scales
from jaxq.formats.dtypes import BF16, F32, WIDE_DTYPES
from jaxq.formats.elements import ElementType, element_of
from jaxq.formats.format import Format
from jaxq.formats.typing import Memory
from jaxq.gpu.triton import ptx
from jaxq.gpu.triton.launch import inside, load
from jaxq.ops.matmul.product import Side
from jaxq.runtime.device import Device


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Source:
    """An operand. A scale is applied as late as it can be, and never where it would round.

    Attributes:
        arrays: Floating point or codes, [matrices, rows, K / phases]: one for each phase, or 4-bit codes for both.
        block_scales: E8M0 and E4M3 ones go into the values, since bf16 holds the product. Wide ones multiply each
            step's sum.
        row_scales: These multiply the whole sum.
        phases: 1 or 2.
        format: That of a QArray.
    """

    arrays: tuple[Memory, ...]
    block_scales: Memory
    row_scales: Memory
    phases: int = dataclasses.field(metadata={"static": True})
    format: Format | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, side: Side, phases: int) -> "Source":
        is_whole = phases == side.codes_per_byte
        arrays = (side.values,) if is_whole else (side.values[..., 0::2], side.values[..., 1::2])
        return cls(arrays, side.block_scales, side.row_scales, phases, side.format)

    @property
    def block_width(self) -> int | None:
        return self.format.block[1] if self.format else None

    @property
    def scales_each_step(self) -> bool:
        return self.block_scales is not None and self.block_scales.dtype in WIDE_DTYPES

    @property
    def dtype(self) -> np.dtype:
        """That of a decoded tile."""
        is_decoded = len(self.arrays) < self.phases or (self.block_scales is not None and not self.scales_each_step)
        return BF16 if is_decoded else self.arrays[0].dtype

    def tiles(
        self, matrix: jax.Array | int, rows: jax.Array, step: jax.Array, depth: int, device: Device
    ) -> tuple[list[jax.Array], jax.Array | None]:
        """Each phase's values in these rows for `depth` of K, and the scale of each row's sum over them."""
        shape, length = (len(rows), depth // self.phases), self.arrays[0].shape[-1]
        columns = step * shape[1] + jnp.arange(shape[1], dtype=jnp.int32)
        mask = inside(shape, (0, step), (shape[0], length))
        tiles = [load(ref.at[matrix, rows[:, None], columns[None, :]], mask) for ref in self.arrays]
        if self.format is None or self.block_width is None:
            return tiles, None
        if self.format.codes_per_byte > 1:
            tiles = [_nibble_values(tiles[0], shift, self.format.element, device) for shift in (0, 4)]
        stored = self._scales(matrix, rows, step, depth)
        factors = scales.multiplier(stored, None, self.format, ptx.primitives_for(device))
        if self.scales_each_step:
            return tiles, factors

        def scaled(tile: jax.Array, width: int) -> jax.Array:
            split = blocks.split(tile if tile.dtype == BF16 else tile.astype(F32), (1, width))
            product = split * jnp.expand_dims(factors.astype(split.dtype), blocks.WITHIN_BLOCK)
            return blocks.join(product.astype(BF16), shape)

        return [scaled(tile, self.block_width // self.phases) for tile in tiles], None

    def _scales(self, matrix: jax.Array | int, rows: jax.Array, step: jax.Array, depth: int) -> jax.Array:
        """[rows] for a scale of the step's sum, else [rows, blocks]. Past an edge, any will do."""
        assert self.format is not None
        height, width = self.format.block[0] or 1, self.format.block[1] or 1
        ref, row = self.block_scales, lax.div(rows, np.int32(height))
        if self.scales_each_step:
            return ref[matrix, row, lax.div(step * depth, np.int32(width))]
        across = depth // width
        column = step * across + jnp.arange(across, dtype=jnp.int32)
        column = jnp.minimum(column, ref.shape[2] - 1) if ref.shape[2] % across else column
        return ref[matrix, row[:, None], column[None, :]]


def _nibble_values(packed: jax.Array, shift: int, element: ElementType, device: Device) -> jax.Array:
    if element in ptx.NIBBLE_DECODERS and not device.interprets:
        return ptx.NIBBLE_DECODERS[element](packed, shift)
    return element_of(element).decode((packed.astype(jnp.int32) >> shift) & 15, ptx.primitives_for(device)).astype(BF16)
