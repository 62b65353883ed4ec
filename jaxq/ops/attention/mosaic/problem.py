"""The sizes of one call, which all of its kernels share."""

import dataclasses

import jax
import numpy as np

from jaxq.gpu.mosaic.indices import divide
from jaxq.gpu.mosaic.tiling import WGMMA_M, Tiling
from jaxq.ops.attention.mask import Mask
from jaxq.ops.attention.mosaic import order
from jaxq.ops.attention.mosaic.sweep import MaskedScheduler
from jaxq.ops.attention.reference import LOG2_E, Operands
from jaxq.ops.attention.rounding import TILE, Rounding
from jaxq.runtime.device import Device
from jaxq.runtime.shapes import pad_to

WIDTHS = 64, 128, 256


@dataclasses.dataclass(frozen=True)
class Problem:
    """Its width is one of `WIDTHS`, and `dtype` is that of the results."""

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    width: int
    dtype: np.dtype
    mask: Mask
    rounding: Rounding | None
    scale: float
    device: Device

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def bits_per_unit(self) -> float:
        """What makes a score of a product."""
        return self.scale * LOG2_E

    @property
    def run(self) -> int:
        """How `casts.to_16_bits` orders the keys."""
        return order.AS_GIVEN if self.rounding is None else order.FOR_BLOCKS

    @property
    def like_q(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, self.queries, self.heads * self.width), self.dtype)

    @property
    def like_k(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, self.keys, self.kv_heads * self.width), self.dtype)

    def kv_head(self, head: jax.Array) -> jax.Array:
        return divide(head, self.group)

    def over_queries(self, warpgroups: int, keys_at_once: int) -> MaskedScheduler:
        tile = Tiling(warpgroups * WGMMA_M, self.width, warpgroups, keys_at_once)
        sizes = self.queries, self.width, self.keys, tile, self.device.sm_count, self.batch * self.heads
        return MaskedScheduler(*sizes, mask=self.mask, heads=self.heads)

    def over_keys(self, warpgroups: int) -> MaskedScheduler:
        tile = Tiling(warpgroups * WGMMA_M, self.width, warpgroups, WGMMA_M)
        sizes = self.keys, self.width, self.queries, tile, self.device.sm_count, self.batch * self.kv_heads
        return MaskedScheduler(*sizes, mask=self.mask.transposed(), heads=self.kv_heads, repeats=self.group)


def padded(
    operands: Operands, mask: Mask, rounding: Rounding | None, scale: float, device: Device
) -> tuple[Problem, Operands]:
    """Pallas lets TMA load no more rows than an array has. A cast gives whole tiles, but the cotangent has none."""
    width = next(each for each in WIDTHS if each >= operands.q.shape[3])
    q, k, v = (pad_to(each, (len(each), max(each.shape[1], TILE), each.shape[2], width)) for each in operands[:3])
    centre = None if operands.centre is None else pad_to(operands.centre, (len(k), k.shape[2], width))
    sizes = len(q), q.shape[1], k.shape[1], q.shape[2], k.shape[2], width
    return Problem(*sizes, q.dtype, mask, rounding, scale, device), operands._replace(q=q, k=k, v=v, centre=centre)
