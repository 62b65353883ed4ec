"""SwiGLU and the requantization of its result, in one pass."""

import jax

from jaxq import reference
from jaxq.formats.format import BF16
from jaxq.kernels.device import Device
from jaxq.kernels.triton.ptx import primitives_for
from jaxq.kernels.triton.tiles import Tiled, choose_tile, map_tiles


def swiglu_qdq(
    gate: jax.Array, up: jax.Array, route_weight: jax.Array | None, *, limit: float | None, device: Device
) -> jax.Array:
    rows, width = gate.shape
    shape = (1, rows, width)
    (hidden,) = map_tiles(
        lambda *tiles: [reference.swiglu_qdq(*tiles, limit=limit, primitives=primitives_for(device))],
        [Tiled(gate[None]), Tiled(up[None]), None if route_weight is None else Tiled(route_weight[None], (1, None))],
        [Tiled(jax.ShapeDtypeStruct(shape, BF16))],
        name="swiglu_qdq",
        shape=shape,
        tile=choose_tile(rows, width, (1, 32)),
        device=device,
    )
    return hidden[0]
