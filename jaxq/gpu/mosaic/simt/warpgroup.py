"""Tiles to and from the arrays of a Mosaic kernel that was written with Pallas's own layouts."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.dtypes import F32
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.ptx import I32, THREADS
from jaxq.gpu.mosaic.simt.cta import Cta
from jaxq.gpu.mosaic.simt.evaluator import PTX, apply
from jaxq.gpu.mosaic.simt.layout import REGISTER, Layout, bits
from jaxq.gpu.mosaic.simt.tile import Tile

_MOST_NEIGHBOURS = 4  # As in a load for which Pallas chooses the layout.


class Warpgroup:
    """Its arrays with the shape of a tile are in one layout: `wgmma`'s, or else strided. All others are strided."""

    def __init__(self, shape: tuple[int, ...], is_wgmma: bool) -> None:
        self.cta, self._wgmma_shape = Cta(THREADS, is_whole=False), shape if is_wgmma else None
        self._runs = max(THREADS, math.prod(shape) // _MOST_NEIGHBOURS)

    def apply(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """`function(primitives, *args)`, for pytrees of Pallas's arrays."""
        tiles = jax.tree.map(self._tile_of, args)
        return jax.tree.map(self._array_of, apply(self.cta, functools.partial(function, PTX), *tiles))

    def _tile_of(self, array: jax.Array) -> Tile:
        if array.size == 1:
            scalar = ptx.scalar_of(_in_32_bits(array))
            return Tile(self.cta, Layout.of((), array.shape), array.dtype, scalar)
        layout, pallas, order = self._layouts(array.shape)
        registers = ptx.fragment_of(_in_32_bits(plgpu.layout_cast(array, pallas)), pallas, np.argsort(order).tolist())
        return Tile(self.cta, layout, array.dtype, registers)

    def _array_of(self, tile: Tile) -> jax.Array:
        shape = tile.layout.shape
        if not tile.layout.places:
            return jnp.broadcast_to(_from_32_bits(tile.scalar, tile.dtype), shape)
        layout, pallas, order = self._layouts(shape)
        return _from_32_bits(ptx.array_of(tile.moved(layout).registers, shape, pallas, order), tile.dtype)

    def _layouts(self, shape: tuple[int, ...]) -> tuple[Layout, PyTree, list[int]]:
        """Ours, Pallas's, and which of our registers each of Pallas's is."""
        size = math.prod(shape)
        if any(side.bit_count() > 1 for side in shape) or size % THREADS:
            raise ValueError(
                f"in a Mosaic kernel, a tile, its codes and its scales need sides that are powers of two, and "
                f"{THREADS} values or more, not shape {shape}; use a larger tile, or fake_quantize"
            )
        order = np.arange(size // THREADS)
        if shape != self._wgmma_shape:
            run = max(1, size // self._runs)
            layout = Layout.of(Layout.strided([size], THREADS, run).places, shape)
            return layout, plgpu.Layout.WG_STRIDED(shape, vec_size=run), order.tolist()
        rows = (*[REGISTER] * bits(shape[0] // 64), 6, 5, REGISTER, 4, 3, 2)
        columns = (*[REGISTER] * bits(shape[1] // 8), 1, 0, REGISTER)
        by_fragment = order.reshape(shape[0] // 64, 2, shape[1] // 8, 2).transpose(0, 2, 1, 3)
        return Layout((rows, columns)), plgpu.Layout.WGMMA, by_fragment.ravel().tolist()


def _in_32_bits(array: jax.Array) -> jax.Array:
    if array.dtype in (F32, I32):
        return array
    return lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}").astype(I32)


def _from_32_bits(array: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype in (F32, I32):
        return array
    return lax.bitcast_convert_type(array.astype(f"uint{8 * dtype.itemsize}"), dtype)
