"""`RegisterEpilogue` for the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import F32
from jaxq.gpu.mosaic.epilogue.base import AXES, Epilogue
from jaxq.gpu.mosaic.scheduler import WorkTile


class InterpretedEpilogue(Epilogue):
    """The sums are the whole tile, and the result has whole tiles of columns."""

    def prefetch(self, work: WorkTile) -> None:
        """There is no latency to hide."""

    def store(self, sums: jax.Array, work: WorkTile) -> None:
        def spread(name: str) -> jax.Array:
            axis = AXES[name]
            indices = (work.row, work.column)[axis] + jnp.arange(sums.shape[axis], dtype=jnp.int32)
            values = self.factors[name][...].at[work.matrix, indices].get(mode="clip")
            return jnp.expand_dims(values.astype(F32), 1 - axis)

        results = self._results(sums, spread)

        @pl.loop(np.int32(0), jnp.minimum(work.end - work.row, self.tile.m))
        def _(row: jax.Array) -> None:
            self.out_gmem[work.row + row, work.member, pl.ds(work.column, self.tile.n)] = results[row]
