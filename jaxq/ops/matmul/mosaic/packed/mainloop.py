"""What every way of multiplying a stage of the packed product has in common."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic.epilogue import Epilogue, Fragment, RegisterEpilogue
from jaxq.gpu.mosaic.indices import divide
from jaxq.gpu.mosaic.pipeline import Pipeline, Turn
from jaxq.gpu.mosaic.scheduler import TileScheduler, WorkTile
from jaxq.gpu.mosaic.tiling import Tiling
from jaxq.ops.matmul.mosaic.packed.decode import Decoder
from jaxq.ops.matmul.product import Product

Scales = dict[str, jax.Array]  # A stage's, in registers, by the names that its PTX has for them.


@dataclasses.dataclass(kw_only=True)
class Mainloop(abc.ABC):
    """One consumer's. Scales are loaded by one method and decoded by another, so that work can come between.

    Attributes:
        product: Of refs to global memory.
        pipeline: Its stages hold x and w, each as [spans of K, rows, a span].
        scratch: As `scratch_types` asks for it.
        warpgroup: This consumer's number.
        w_rows: This thread's rows of w, within a tile.
        fragment: The results that it hands to the epilogue.
        sum_dtype: That of the tensor cores' sums.
    """

    product: Product
    pipeline: Pipeline
    scratch: Sequence[Ref]
    warpgroup: jax.Array
    w_rows: Sequence[jax.Array] = dataclasses.field(init=False)
    fragment: Fragment = dataclasses.field(init=False)
    sum_dtype: ClassVar[np.dtype] = F32

    def __post_init__(self) -> None:
        self.tile, self.w = self.pipeline.scheduler.tile, self.product.w
        self.w_smem = self.pipeline.smem[-1]

    @property
    def x_smem(self) -> Ref:
        return self.pipeline.smem[0]

    @property
    def format(self) -> Format:
        assert self.w.format
        return self.w.format

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.format, self.x_smem.dtype)

    @property
    def gain(self) -> float:
        """What the sums lack, beyond the product's factors."""
        return self.decoder.sum_gain

    @property
    def waits_first(self) -> bool:
        """Whether scales are loaded after the wait for a stage, where ptxas can put them behind its `wgmma`s."""
        return False

    @staticmethod
    def x_rows(tile: Tiling) -> int:
        """In a stage."""
        return tile.m

    @classmethod
    def scratch_types(cls, scheduler: TileScheduler, product: Product, out_dtype: np.dtype) -> tuple[PyTree, ...]:
        return ()

    def epilogue(self, out_gmem: Ref) -> Epilogue:
        return self._epilogue(RegisterEpilogue, out_gmem, fragment=self.fragment)

    def _epilogue(self, kind: Callable[..., Epilogue], out_gmem: Ref, **own: object) -> Epilogue:
        fusion = self.product.fusion
        joins = {"residual_gmem": fusion.residual, "is_gated": fusion.is_gated}
        return kind(tile=self.tile, factors=self.product.factors, out_gmem=out_gmem, gain=self.gain, **joins, **own)

    def scale_starts(self, work: WorkTile) -> list[jax.Array]:
        """Where the block scales of this thread's rows start."""
        if self.w.block_scales is None:
            return []
        (_, rows, columns), height = self.w.block_scales.shape, self.format.block[0] or 1
        return [
            (work.matrix * rows + jnp.minimum(divide(work.column + row, height), rows - 1)) * columns
            for row in self.w_rows
        ]

    def drain(self) -> None:  # noqa: B027
        """After the last tile."""

    @abc.abstractmethod
    def load_scales(self, starts: list[jax.Array], k: jax.Array) -> list[jax.Array]:
        """The block scales of stage `k`, given `scale_starts`. Past an edge, any will do."""

    @abc.abstractmethod
    def decode_scales(self, loaded: list[jax.Array]) -> Scales: ...

    @abc.abstractmethod
    def zeros(self) -> jax.Array: ...

    @abc.abstractmethod
    def multiply(self, sums: jax.Array, stage: jax.Array, k: jax.Array, scales: Scales) -> jax.Array:
        """Adds the product of a stage, which is number `k` along K, to the sums."""

    @abc.abstractmethod
    def finish(self, sums: jax.Array, turn: Turn, epilogue: Epilogue) -> None:
        """Joins the sums with those of other slices of K, and has them stored."""
