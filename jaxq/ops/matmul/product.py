"""A product as matmul kernels take it, whether it is single, batched or grouped."""

import dataclasses
import math
from fractions import Fraction
from typing import Self

import jax
import jax.numpy as jnp

from jaxq.formats.codebook import Codebook
from jaxq.formats.format import Format
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.typing import Memory
from jaxq.ops.matmul.reference import Fusion, scales_after_sum
from jaxq.ops.quantize.reference import parts
from jaxq.runtime.groups import Groups


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Side:
    """An operand as a stack of matrices: arrays outside a kernel, and refs inside.

    Attributes:
        values: Floating point or codes, [matrices, rows, K / codes per byte].
        block_scales: Scales that change along K, [matrices, blocks, blocks], with E8M0 as bytes.
        row_scales: Scales that do not, [matrices or 1, rows or 1].
        format: That of a QArray.
        codebook: That of a RotatedArray's codes.
        is_transposed: Whether the values, though not the scales, are stored as [matrices, K, rows / codes per byte].
    """

    values: Memory
    block_scales: Memory
    row_scales: Memory
    format: Format | None = dataclasses.field(metadata={"static": True})
    codebook: Codebook | None = dataclasses.field(default=None, metadata={"static": True})
    is_transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def codes_per_byte(self) -> int | Fraction:
        return 2 if self.codebook else self.format.codes_per_byte if self.format else 1

    @classmethod
    def of(cls, operand: Operand, stack: tuple[int, ...]) -> Self:
        """`stack` holds the leading axes that count matrices. The others, but for the last, count rows."""
        matrices = math.prod(stack)
        if not isinstance(operand, QArray):
            return cls(operand.reshape(matrices, -1, operand.shape[-1]), None, None, None)
        codes, scales, global_scale = parts(operand)
        block_scales, row_scales = (None, scales) if scales_after_sum(operand) else (scales, global_scale)
        if row_scales is not None and row_scales.size > 1:
            rows = row_scales.shape[len(stack) :]
            shape = (*stack, *(rows if math.prod(rows) == 1 else (*codes.shape[len(stack) : -1], 1)))
            row_scales = jnp.broadcast_to(row_scales, shape)
        return cls(
            codes.reshape(matrices, -1, codes.shape[-1]),
            None if block_scales is None else block_scales.reshape(matrices, -1, block_scales.shape[-1]),
            None if row_scales is None else row_scales.reshape(min(matrices, row_scales.size), -1),
            operand.format,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Product:
    """Its result is [m, batch, n].

    Attributes:
        x: One matrix. Without groups, each member of the batch has rows of its own, and they are interleaved.
        w: A matrix for each member, and with groups for each expert's.
        bias: None, or [matrices, n].
        groups: None, or which rows each expert has.
        batch: The number of members.
        fusion: For a single product. If it is gated, w has a matrix for the gate and one for up.
    """

    x: Side
    w: Side
    bias: Memory
    groups: Groups | None
    batch: int = dataclasses.field(metadata={"static": True})
    fusion: Fusion = dataclasses.field(default_factory=Fusion)

    @classmethod
    def of(cls, x: Operand, w: Operand, bias: jax.Array | None, groups: Groups | None) -> Self:
        *stack, n, _ = w.shape
        bias = None if bias is None else bias.reshape(-1, n)
        return cls(Side.of(x, ()), Side.of(w, tuple(stack)), bias, groups, math.prod(stack[groups is not None :]))

    @property
    def factors(self) -> dict[str, Memory]:
        """What an epilogue applies to the sums."""
        named = {"row_scale": self.x.row_scales, "column_scale": self.w.row_scales, "bias": self.bias}
        return {name: factor for name, factor in named.items() if factor is not None}

    def bare(self) -> Self:
        """With nothing for an epilogue to do."""
        x, w = (dataclasses.replace(side, row_scales=None) for side in (self.x, self.w))
        return dataclasses.replace(self, x=x, w=w, bias=None, fusion=Fusion())

    @property
    def x_members(self) -> int:
        return 1 if self.groups else self.batch

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        _, rows, length = self.w.values.shape
        stored = rows, int(length * self.w.codes_per_byte)
        n, k = stored[::-1] if self.w.is_transposed else stored
        return self.x.values.shape[1] // self.x_members, n, k
