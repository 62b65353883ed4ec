"""Chooses the packed product's tile from a table of measured times, which `python -m benchmarks.tune` rewrites.

How K is divided sets the order of the sum, so it depends on M, K and the format alone. A slice of w's rows then gives
the bits of the whole product, whichever tile is chosen.
"""

import csv
import dataclasses
import functools
from pathlib import Path

from jax.experimental import pallas as pl

from jaxq.formats.dtypes import BF16
from jaxq.formats.format import Format
from jaxq.gpu.mosaic.tiling import K_BLOCK, WGMMA_M, Tiling, in_clusters
from jaxq.ops.matmul.mosaic.packed.decode import Decoder
from jaxq.ops.matmul.mosaic.packed.mma import MOST_ROWS, WARPGROUP_K
from jaxq.ops.matmul.product import Product
from jaxq.runtime.device import Device
from jaxq.runtime.shapes import round_up

# A row is a tile, and its time for a wave in us for each kind of product; blank where it does not fit an SM.
TABLE = Path(__file__).with_name("tiles.csv")

_MOST_SLICED_ROWS = 4 * WGMMA_M  # Beyond these, there are tiles enough without dividing K.
_MOST_PARTS = 4
_K_PER_ROW = 20  # With less of K for each row of x, a part's f32 sums take too long to write and read back.


def parts_of_k(product: Product) -> int:
    """For split-K, since a narrow weight has fewer of `wgmma`'s tiles than the GPU has SMs."""
    k, is_single = product.sizes[2], product.groups is None and product.batch == 1
    if not is_single or product.x.format or not MOST_ROWS < (height := _height(product)) <= _MOST_SLICED_ROWS:
        return 1
    most = max(1, k // (_K_PER_ROW * round_up(height, WGMMA_M)))
    return min(1 << (most.bit_length() - 1), _MOST_PARTS)


def choose(product: Product, device: Device, parts: int = 1) -> Tiling:
    (m, n, k), groups, height = product.sizes, product.groups, _height(product)
    if device.interprets:
        is_deep = not groups or height < K_BLOCK or (height == K_BLOCK and product.w.values.dtype.itemsize == 1)
        return Tiling(height if groups else WGMMA_M, K_BLOCK, 1, 2 * K_BLOCK if is_deep else K_BLOCK)
    # With groups, how many tiles there are is known only at run time. About this many experts are reached.
    experts = len(product.w.values) // product.batch
    likely = max(round(experts * (1 - (1 - 1 / experts) ** m)), pl.cdiv(m, height))

    def waves(tile: Tiling) -> int:
        down = likely if groups else pl.cdiv(m, tile.m)
        return pl.cdiv(parts * product.batch * down * pl.cdiv(n, tile.n), device.sm_count)

    times = {
        tile: time
        for tile, time in _times("blocks" if product.x.format else _kind(product.w.format)).items()
        if (product.x.format or _divides_k_as_it_must(tile, height, k, groups is not None))
        and (groups is None or tile.m >= height)
        and not (product.w.is_transposed and tile.n.bit_count() > 1)  # Its columns are then a span.
    }
    tile = min(times, key=lambda tile: waves(tile) * times[tile])
    if product.w.codebook:  # A span of x is twice as long in int8.
        tile = dataclasses.replace(tile, k=max(tile.k, K_BLOCK))
    return in_clusters(tile, m, n, waves(tile), device) if tile.m > max(tile.n, WGMMA_M) else tile


def _height(product: Product) -> int:
    """The rows for which a tile is chosen. Some weights need `wgmma`'s tiles, and some `mma`'s."""
    rows = product.groups.height if product.groups else product.sizes[0]
    w, x_dtype = product.w, BF16 if product.fusion.act_format else product.x.values.dtype
    if w.format and w.format.codes.bits == 6:
        return min(rows, MOST_ROWS)
    suits_mma = w.codebook or (w.format and not w.is_transposed and Decoder(w.format, x_dtype).suits_mma)
    return rows if suits_mma else max(rows, WGMMA_M)


def _divides_k_as_it_must(tile: Tiling, m: int, k: int, is_grouped: bool) -> bool:
    if m <= MOST_ROWS:  # Two warpgroups on the same rows hide more latency, unless K is short or must be padded.
        is_deep = m <= 16 and k > 4 * WARPGROUP_K and round_up(k, 2 * WARPGROUP_K) < 1.1 * k
        return tile.m == max(8, pl.next_power_of_2(m)) and tile.k == WARPGROUP_K * (1 + is_deep)
    k_slices = 2 if m <= (WGMMA_M if is_grouped else _MOST_SLICED_ROWS) else 1
    return tile.m > MOST_ROWS and tile.k_slices == k_slices and (k_slices == 1 or tile.k == k_slices * K_BLOCK)


def _kind(format: Format | None) -> str:
    """The format in the table that takes about the same time and registers to decode."""
    if format and format.has_wide_scales and format.block[1]:
        return "fp8_128x128"
    return "nvfp4" if format is None or format.codes.bits == 4 else "fp8_32x32"


def tile_of(row: dict[str, str]) -> Tiling:
    return Tiling(int(row["m"]), int(row["n"]), int(row["warpgroups"]), int(row["k"]))


def read_table() -> list[dict[str, str]]:
    return list(csv.DictReader(TABLE.read_text().splitlines()))


@functools.cache
def _times(kind: str) -> dict[Tiling, float]:
    return {tile_of(row): float(row[kind]) for row in read_table() if row[kind]}
