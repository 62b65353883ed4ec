"""Chooses the tile of the FP8 product that is scaled per tensor or per row."""

import dataclasses

import jax
from jax.experimental import pallas as pl

from jaxq.gpu.mosaic.tiling import K_BLOCK, Tiling, in_clusters
from jaxq.runtime.device import Device

# The largest two fill the registers. Accurate sums need a second accumulator, which fits 64 rows at a time, in PTX.
_LARGEST = {"fast": Tiling(128, 256, 2), "accurate": Tiling(256, 128, 2)}
_SMALLER = (
    *(Tiling(128, n, 2) for n in (192, 176, 128, 96, 64, 32)),
    *(Tiling(64, n, 1) for n in (128, 96, 64, 32, 16)),
)
_EDGE_COST = 32  # Loading a row or a column takes about as long as computing this many outputs, on an H100.


def choose_tiling(m: int, n: int, k: int, fast_accum: bool, device: Device) -> Tiling:
    """The tile whose last wave ends soonest."""

    def waves(tile: Tiling) -> int:
        return pl.cdiv(pl.cdiv(m, tile.m) * pl.cdiv(n, tile.n), device.sm_count)

    # The PTX needs the wider swizzle.
    has_ptx = jax.__version_info__ >= (0, 11) and not device.interprets and k % K_BLOCK != K_BLOCK // 2
    tiles = (_LARGEST["fast" if fast_accum else "accurate"], *_SMALLER) if fast_accum or has_ptx else _SMALLER
    tile = min(tiles, key=lambda tile: waves(tile) * (tile.m * tile.n + _EDGE_COST * (tile.m + tile.n)))
    # Small tiles take several K blocks a step, to wait for the tensor cores less often.
    stage_bytes = (40 if fast_accum else 64) * 1024
    depths = (
        depth
        for depth in (4 * K_BLOCK, 2 * K_BLOCK)
        if depth < k + K_BLOCK and (tile.m + tile.n) * depth <= stage_bytes
    )
    return in_clusters(dataclasses.replace(tile, k=next(depths, K_BLOCK)), m, n, waves(tile), device)
