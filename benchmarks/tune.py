"""Times each tile of the packed product, and rewrites the table from which tiles are chosen."""

import csv
import functools

import jax
import jax.numpy as jnp
from rich.progress import track

import jaxq
from benchmarks.clock import race
from jaxq.gpu.mosaic.tiling import Tiling
from jaxq.ops.matmul.mosaic.packed import tiles
from jaxq.ops.matmul.mosaic.packed.linear import linear
from jaxq.runtime.device import device_for

_K, _WAVES, _ROUNDS = 4096, 4, 5


def main() -> None:
    table = tiles.read_table()
    for kind in track(list(table[0])[4:], "Timing"):
        rows = {str(tiles.tile_of(row)): row for row in table if row[kind]}
        times = race({name: _waves(kind, tiles.tile_of(row)) for name, row in rows.items()}, _ROUNDS)
        for name, row in rows.items():
            row[kind] = f"{times[name] / _WAVES:.1f}"
    with tiles.TABLE.open("w") as file:
        writer = csv.DictWriter(file, list(table[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(table)


def _waves(kind: str, tile: Tiling) -> functools.partial[jax.Array]:
    """A few tiles for every SM. With many rows, the tiles of a wave share their weights, as they would in use.

    The lowest tiles get one row, the usual case, in which TMA is slower because it fills the others with zeros.
    """
    device, down = device_for(), _WAVES if tile.m > 32 else 1
    x = _operand("fp8_1x128" if kind == "blocks" else None, down * tile.m if tile.m > 8 else 1)
    w = _operand("fp8_128x128" if kind == "blocks" else kind, _WAVES // down * device.sm_count * tile.n)
    product = functools.partial(linear, out_dtype=jnp.dtype(jnp.bfloat16), fast_accum=False, device=device, tile=tile)
    return functools.partial(jax.jit(product), x, w, None, None)


@functools.cache
def _operand(format: str | None, rows: int) -> jax.Array | jaxq.QArray:
    values = jnp.tile(jax.random.normal(jax.random.key(0), (1024, _K), jnp.bfloat16), (-(-rows // 1024), 1))[:rows]
    return values if format is None else jaxq.quantize(values, format)


if __name__ == "__main__":
    main()
