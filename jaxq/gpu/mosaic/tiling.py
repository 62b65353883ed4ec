"""How the Hopper matmul divides its work."""

import dataclasses

from jax.experimental import pallas as pl

from jaxq.runtime.device import Device

SLAB = 64  # The rows of one `wgmma`.
CHUNK = 128  # The K of one swizzled row, and of one tensor-core sum when accumulating accurately.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A block's share of the output.

    Attributes:
        m: The tile's rows.
        n: Its columns.
        warpgroups: How many multiply. One more only loads.
        k: The K of one pipeline stage.
        shared: None, or the operand ("x" or "w") of which a cluster of two blocks loads one copy.
    """

    m: int
    n: int
    warpgroups: int
    k: int = CHUNK
    shared: str | None = None

    @property
    def slabs(self) -> int:
        """Where warpgroups share out x's rows: how many slabs each has."""
        return self.m // (self.warpgroups * SLAB)

    @property
    def splits(self) -> int:
        """Where each has one slab of w's rows: how many share a slab, each with a part of K."""
        return self.warpgroups * SLAB // self.n

    @property
    def cluster(self) -> tuple[int, int]:
        """The tiles, down and across, that a cluster computes together."""
        return 1 + (self.shared == "w"), 1 + (self.shared == "x")


def in_clusters(tile: Tiling, m: int, n: int, waves: int, device: Device) -> Tiling:
    """A cluster halves the loads of the longer side, but starts slowly, and must not add a tile."""
    shared, pairs = ("x", pl.cdiv(n, tile.n)) if tile.m > tile.n else ("w", pl.cdiv(m, tile.m))
    use_cluster = tile.warpgroups == 2 and waves > 1 and pairs % 2 == 0 and not device.interprets
    return dataclasses.replace(tile, shared=shared if use_cluster else None)
