"""The packed product's arithmetic in jax.numpy, for the interpreter, which cannot run PTX."""

import jax
import jax.numpy as jnp
from jax import Ref, lax

from jaxq.formats import scales
from jaxq.formats.dtypes import F32
from jaxq.formats.primitives import PORTABLE
from jaxq.gpu.mosaic.epilogue import Epilogue, InterpretedEpilogue
from jaxq.gpu.mosaic.pipeline import Turn
from jaxq.gpu.mosaic.scheduler import WorkTile
from jaxq.ops.matmul.mosaic.packed.mainloop import Mainloop, Scales
from jaxq.ops.matmul.product import Side


class InterpretedMainloop(Mainloop):
    """One warpgroup has the whole tile. What stands for a stage's scales is where to find them."""

    @property
    def gain(self) -> float:
        return 1.0

    def epilogue(self, out_gmem: Ref) -> Epilogue:
        return self._epilogue(InterpretedEpilogue, out_gmem)

    def scale_starts(self, work: WorkTile) -> list[jax.Array]:
        return [work.matrix, work.row, work.column]

    def load_scales(self, starts: list[jax.Array], k: jax.Array) -> list[jax.Array]:
        return starts

    def decode_scales(self, loaded: list[jax.Array]) -> Scales:
        return dict(zip(("matrix", "row", "column"), loaded, strict=True))

    def zeros(self) -> jax.Array:
        return jnp.zeros((self.tile.m, self.tile.n), self.sum_dtype)

    def multiply(self, sums: jax.Array, stage: jax.Array, k: jax.Array, scales: Scales) -> jax.Array:
        x_stored, w_stored = (jnp.concatenate(list(smem[stage]), 1) for smem in (self.x_smem, self.w_smem))
        x = self._values(self.product.x, x_stored, jnp.int32(0), scales["row"], k)
        w = self._values(self.w, w_stored, scales["matrix"], scales["column"], k)
        return sums + jnp.matmul(x, w.T, precision=lax.Precision.HIGHEST)

    def finish(self, sums: jax.Array, turn: Turn, epilogue: Epilogue) -> None:
        epilogue.store(sums, turn.work)

    def _values(self, side: Side, stored: jax.Array, matrix: jax.Array, top: jax.Array, k: jax.Array) -> jax.Array:
        format = side.format
        if format is None:
            return stored.astype(F32)
        element = format.codes
        values = element.decode(element.unpack(stored.view(element.codes_dtype)), PORTABLE)
        values = values.T if side.is_transposed else values
        if side.block_scales is None:
            return values
        rows = (top + jnp.arange(len(values), dtype=jnp.int32)) // (format.block[0] or 1)
        columns = (k * self.tile.k + jnp.arange(self.tile.k, dtype=jnp.int32)) // (format.block[1] or 1)
        block_scales = side.block_scales[...].at[matrix, rows[:, None], columns[None, :]].get(mode="clip")
        return values * scales.multiplier(block_scales.view(format.scale_dtype), None, format, PORTABLE)
