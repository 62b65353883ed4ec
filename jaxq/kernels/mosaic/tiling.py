"""How the Hopper matmul divides its work."""

import dataclasses

from jax.experimental import pallas as pl

from jaxq.kernels.device import Device

SLAB = 64  # The rows of one `wgmma`.
CHUNK = 128  # The K of one swizzled row, and of one tensor-core sum when accumulating accurately.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A block's share of the output.

    Attributes:
        warpgroups: How many multiply, each on rows of its own. One more only loads.
        slabs: 64-row slabs for each of them.
        n: The tile's columns.
        k: The K of one pipeline stage.
        shared: None, or the operand ("x" or "w") of which a cluster of two blocks loads one copy.
    """

    warpgroups: int
    slabs: int
    n: int
    k: int = CHUNK
    shared: str | None = None

    @property
    def m(self) -> int:
        return self.warpgroups * self.slabs * SLAB

    @property
    def cluster(self) -> tuple[int, int]:
        """The tiles, down and across, that a cluster computes together."""
        return 1 + (self.shared == "w"), 1 + (self.shared == "x")


# The largest two fill the registers. Accurate sums need a second accumulator, which only fits slab by slab.
_LARGEST = {"fast": Tiling(2, 1, 256), "accurate": Tiling(2, 2, 128)}
_SMALLER = (*(Tiling(2, 1, n) for n in (192, 176, 128, 96, 64, 32)), *(Tiling(1, 1, n) for n in (128, 96, 64, 32, 16)))
_EDGE_COST = 32  # Loading a row or a column takes about as long as computing this many outputs, on an H100.


def choose_tiling(m: int, n: int, k: int, fast_accum: bool, device: Device, within_blocks: bool = False) -> Tiling:
    """The tile whose last wave ends soonest. `within_blocks` keeps its columns within one of w's scale blocks."""

    def waves(tile: Tiling) -> int:
        return pl.cdiv(pl.cdiv(m, tile.m) * pl.cdiv(n, tile.n), device.cores)

    tiles = (_LARGEST["fast" if fast_accum else "accurate"], *_SMALLER)
    if within_blocks:  # With a factor for each sum, two slabs or two wide chunks would spill registers.
        tiles = tuple(each for each in _SMALLER if CHUNK % each.n == 0)
    tile = min(tiles, key=lambda tile: waves(tile) * (tile.m * tile.n + _EDGE_COST * (tile.m + tile.n)))
    # Small tiles take several chunks a step, to wait for the tensor cores less often.
    stage_bytes = (40 if fast_accum or within_blocks else 64) * 1024
    depths = (
        depth for depth in (4 * CHUNK, 2 * CHUNK) if depth < k + CHUNK and (tile.m + tile.n) * depth <= stage_bytes
    )
    # A cluster halves the loads of the longer side, but starts slowly, and must not add a tile.
    shared, pairs = ("x", pl.cdiv(n, tile.n)) if tile.m > tile.n else ("w", pl.cdiv(m, tile.m))
    use_cluster = tile.warpgroups == 2 and waves(tile) > 1 and pairs % 2 == 0 and not device.interprets
    return dataclasses.replace(tile, k=next(depths, CHUNK), shared=shared if use_cluster else None)
