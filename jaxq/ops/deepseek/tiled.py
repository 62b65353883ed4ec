"""SwiGLU with the rounding of its result, in one pass, as a function of tiles."""

import jax

from jaxq.formats.dtypes import BF16
from jaxq.gpu.tile_map import Grid, Tiled, TileMap, choose_tile
from jaxq.ops.deepseek import reference


def swiglu_qdq(
    tiles: TileMap, gate: jax.Array, up: jax.Array, route_weight: jax.Array | None, *, limit: float | None
) -> jax.Array:
    rows, width = gate.shape
    grid = Grid((1, rows, width), choose_tile(rows, width, (1, 32)))
    (hidden,) = tiles(
        lambda *own: [reference.swiglu_qdq(*own, limit=limit, primitives=tiles.primitives)],
        [Tiled(gate[None]), Tiled(up[None]), None if route_weight is None else Tiled(route_weight[None], (1, None))],
        [Tiled(jax.ShapeDtypeStruct(grid.shape, BF16))],
        grid,
        name="swiglu_qdq",
    )
    return hidden[0]


def cannot_run_markov_logits(
    _base: object, _prev: object, w1: jax.Array, w2: jax.Array, *_args: object, **_options: object
) -> str | None:
    fits = w1.dtype == w2.dtype == BF16 and w1.shape[1] <= 512
    return None if fits else "needs bf16 matrices of rank 512 or less"
