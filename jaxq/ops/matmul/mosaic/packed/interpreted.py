"""The packed product's arithmetic in jax.numpy, for the interpreter, which cannot run PTX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats import nibbles, scales
from jaxq.formats.dtypes import E2M1, F32
from jaxq.formats.epilogue import epilogue
from jaxq.formats.primitives import PORTABLE
from jaxq.gpu.mosaic.scheduler import Place
from jaxq.ops.matmul.mosaic.packed.mainloop import Share
from jaxq.ops.matmul.product import Side


class Interpreted(Share):
    """One warpgroup has the whole tile. What stands for a step's scales is where to find them."""

    @staticmethod
    def stage_memory(shape: tuple[int, ...], dtype: Any) -> Any:
        return plgpu.SMEM(shape, dtype)

    def zeros(self) -> jax.Array:
        return jnp.zeros((self.tile.m, self.tile.n), self.sum_dtype)

    def scale_starts(self, place: Place) -> Any:
        return place

    def load_scales(self, starts: Any, step: jax.Array) -> Any:
        return starts, step

    def decode_scales(self, loaded: Any) -> Any:
        return loaded

    def load_factors(self, place: Place) -> Any:
        return None

    def multiply(self, sums: jax.Array, slot: jax.Array, scales: Any) -> jax.Array:
        place, step = scales
        x = self._values(self.product.x, self.ring.x[slot], 0, place.row, step)
        w = self._values(self.w, self.ring.w[slot], place.matrix, place.column, step)
        return sums + jnp.matmul(x, w.T, precision=lax.Precision.HIGHEST)

    def finish(self, out: Any, sums: jax.Array, place: Place, turn: jax.Array, factors: Any) -> None:
        columns = place.column + jnp.arange(self.tile.n, dtype=jnp.int32)
        scale, bias = (
            None if ref is None else ref[...].at[place.matrix, columns].get(mode="clip").astype(F32)[None]
            for ref in (self.w.row_scales, self.product.bias)
        )
        values = self._results(sums, place, jnp.float32(1) if scale is None else scale, bias, out.dtype)

        @pl.loop(np.int32(0), jnp.minimum(place.end - place.row, self.tile.m))
        def _(row: jax.Array) -> None:
            out[place.row + row, place.member, pl.ds(place.column, self.tile.n)] = values[row]

    def _results(self, sums: jax.Array, place: Place, scale: jax.Array, bias: Any, dtype: np.dtype[Any]) -> jax.Array:
        return epilogue(sums, scale, bias, dtype)

    def _values(self, side: Side, stage: jax.Array, matrix: Any, top: jax.Array, step: jax.Array) -> jax.Array:
        values, format = jnp.concatenate(list(stage), 1), side.format
        if format is None:
            return values.astype(F32)
        is_nibbles = format.element == E2M1
        values = nibbles.decode_e2m1(nibbles.unpack(values)) if is_nibbles else values.view(format.element).astype(F32)
        if side.block_scales is None:
            return values
        rows = (top + jnp.arange(len(values), dtype=jnp.int32)) // (format.block[0] or 1)
        columns = (step * self.tile.k + jnp.arange(self.tile.k, dtype=jnp.int32)) // (format.block[1] or 1)
        stored = side.block_scales[...].at[matrix, rows[:, None], columns[None, :]].get(mode="clip")
        return values * scales.multiplier(stored.view(format.scale_dtype), None, format, PORTABLE)
