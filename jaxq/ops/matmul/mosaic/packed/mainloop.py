"""A warpgroup's share of the packed product: what every way of computing it has in common."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.format import Format
from jaxq.gpu.mosaic import ptx as assembly
from jaxq.gpu.mosaic.indices import divide
from jaxq.gpu.mosaic.pipeline import Ring
from jaxq.gpu.mosaic.scheduler import Place
from jaxq.gpu.mosaic.tiling import Tiling
from jaxq.ops.matmul.mosaic.packed import decode
from jaxq.ops.matmul.product import Product

PIECE = 128  # The most bytes of a row that the copy engine swizzles. A stage is [pieces of K, rows, a piece].
X_PIECE = PIECE // BF16.itemsize
QUAD = 4  # The threads that hold one row of a tensor core's operand.


class Share(abc.ABC):
    """Loads are started by one method and used by another, so that the kernel can put work between them.

    Attributes:
        rows: This thread's rows of w, within a tile.
        outputs: Its columns of the result.
        sum_dtype: That of the tensor cores' sums.
    """

    rows: Sequence[jax.Array]
    outputs: Sequence[jax.Array]
    sum_dtype: ClassVar[np.dtype[Any]] = F32

    def __init__(self, product: Product, tile: Tiling, ring: Ring, scratch: Sequence[Any], group: jax.Array) -> None:
        self.product, self.w = product, product.w
        self.tile, self.ring, self.scratch, self.group = tile, ring, scratch, group

    @property
    def format(self) -> Format:
        assert self.w.format
        return self.w.format

    @staticmethod
    def stage_memory(shape: tuple[int, ...], dtype: Any) -> Any:
        return plgpu.SMEM(shape, dtype, transforms=_swizzle(shape, dtype))

    @staticmethod
    def x_rows(tile: Tiling) -> int:
        """In a stage."""
        return tile.m

    @classmethod
    def scratch_types(cls, tile: Tiling) -> tuple[Any, ...]:
        """Shared memory, if any, and then barriers."""
        return ()

    @abc.abstractmethod
    def zeros(self) -> Any: ...

    @abc.abstractmethod
    def load_scales(self, starts: Any, step: jax.Array) -> Any:
        """A step's block scales, given `scale_starts`. Past an edge, any will do."""

    @abc.abstractmethod
    def decode_scales(self, loaded: Any) -> Any: ...

    @abc.abstractmethod
    def multiply(self, sums: Any, slot: jax.Array, scales: Any) -> Any:
        """Adds a stage's product to the sums."""

    @abc.abstractmethod
    def finish(self, out: Any, sums: Any, place: Place, turn: jax.Array, factors: Any) -> None:
        """Joins the sums with those of other parts of K, and stores them."""

    def scale_starts(self, place: Place) -> Any:
        """Where the block scales of this thread's rows start."""
        if self.w.block_scales is None:
            return []
        (_, rows, columns), height = self.w.block_scales.shape, self.format.block[0] or 1
        return [
            (place.matrix * rows + jnp.minimum(divide(place.column + row, height), rows - 1)) * columns
            for row in self.rows
        ]

    def load_factors(self, place: Place) -> Any:
        """The scale and the bias of each of this thread's outputs."""

        def element(ref: Any, column: jax.Array, default: float) -> jax.Array:
            if ref is None:
                return jnp.float32(default)
            index = zip((place.matrix, place.column + column), ref.shape, strict=True)
            return ref[tuple(jnp.minimum(each, size - 1) if size > 1 else 0 for each, size in index)]

        return [
            (element(self.w.row_scales, each, 1.0), element(self.product.bias, each, -0.0)) for each in self.outputs
        ]

    def _factor_arguments(self, factors: Any) -> dict[str, Any]:
        gain = np.float32(decode.sum_gain(self.w.format) if self.w.format else 1)
        return {
            f"{name}{index}": value
            for index, (scale, bias) in enumerate(factors)
            for name, value in (("scale", scale * gain), ("bias", bias.astype(F32)))
        }

    def _prepare_rows(self, rows: Sequence[int]) -> str:
        """Code that comes before the `_result`s in these rows below `$top`."""
        return ""

    def _result(self, target: str, total: str, output: int, row: int) -> str:
        """Code that makes an f32 result of a sum, for one of `outputs`."""
        return f"fma.rn.f32 {target}, {total}, $scale{output}, $bias{output};"

    def _corner(self, out: Any, place: Place, row: jax.Array, column: jax.Array) -> dict[str, Any]:
        """`corner`'s arguments for this element of a tile, and `$count`: the rows to store from there on."""
        n, top, left = out.shape[2], place.row + row, place.column + column
        count = jnp.where(left < n, jnp.minimum(place.end - top, self.tile.m - row), 0)
        return {"out": out, "top": top, "left": place.member * n + left, "count": count}

    def _address(self, stages: Any, slot: jax.Array, row: Any, byte: jax.Array) -> jax.Array:
        """Where a stage holds this byte of a row, in pieces that are swizzled in runs of 16 bytes."""
        _, pieces, rows, length = stages.shape
        width = length * stages.dtype.itemsize
        offset = (divide(byte, width) * rows + row) * width + (byte & (width - 1))
        start = assembly.shared_address(stages, _swizzle(stages.shape, stages.dtype)) + slot * (pieces * rows * width)
        return start + (offset ^ ((offset >> 3) & (width - 16)))


def corner(out: Any) -> tuple[str, int]:
    """Code that puts the address of element [`$top`, `$left`] of the result in `corner`, and the bytes in a row."""
    pitch = out.shape[1] * out.shape[2] * out.dtype.itemsize
    code = f"""
    .reg .b64 corner, address; .reg .pred inside; cvta.to.global.u64 corner, $out;
    mad.wide.s32 corner, $top, {pitch}, corner; mad.wide.s32 corner, $left, {out.dtype.itemsize}, corner;"""
    return code, pitch


def _swizzle(shape: tuple[int, ...], dtype: Any) -> tuple[Any, ...]:
    return (plgpu.SwizzleTransform(shape[-1] * np.dtype(dtype).itemsize),)
