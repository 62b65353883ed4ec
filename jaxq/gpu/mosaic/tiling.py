"""How a product is cut into tiles."""

import dataclasses
import math

from jax.experimental import pallas as pl

from jaxq.runtime.device import Device

WGMMA_M = 64  # The rows of one `wgmma`.
K_BLOCK = 128  # The K of one swizzled FP8 row, and of what the tensor cores sum before it is promoted to f32.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A CTA's share of the result.

    Attributes:
        m: The tile's rows.
        n: Its columns.
        warpgroups: The consumers, which multiply. One more, the producer, only issues TMA loads.
        k: The K of one pipeline stage.
        cluster: The tiles, down and across, that a cluster of CTAs computes. TMA multicasts what they share.
    """

    m: int
    n: int
    warpgroups: int
    k: int = K_BLOCK
    cluster: tuple[int, int] = (1, 1)

    @property
    def m_blocks(self) -> int:
        """Where warpgroups share out the rows: how many `wgmma`s high each one's share is."""
        return self.m // (self.warpgroups * WGMMA_M)

    @property
    def k_slices(self) -> int:
        """Where each has one `wgmma` of the columns: how many have the same one, each with a slice of K."""
        return self.warpgroups * WGMMA_M // self.n

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster)


def in_clusters(tile: Tiling, m: int, n: int, waves: int, device: Device) -> Tiling:
    """A cluster halves the loads of the longer side, but starts slowly, and must not add a tile."""
    cluster, pairs = ((1, 2), pl.cdiv(n, tile.n)) if tile.m > tile.n else ((2, 1), pl.cdiv(m, tile.m))
    use_cluster = tile.warpgroups == 2 and waves > 1 and pairs % 2 == 0 and not device.interprets
    return dataclasses.replace(tile, cluster=cluster) if use_cluster else tile
