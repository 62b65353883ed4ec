"""`RegisterEpilogue` for the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import F32
from jaxq.formats.minifloat import widen
from jaxq.gpu.mosaic.epilogue.base import AXES, JoiningEpilogue
from jaxq.gpu.mosaic.epilogue.joins import Join
from jaxq.gpu.mosaic.scheduler import WorkTile


class InterpretedEpilogue(JoiningEpilogue):
    """The sums are the whole tile, and the result has whole tiles of columns."""

    def prefetch(self, work: WorkTile) -> None:
        """There is no latency to hide."""

    def store(self, sums: jax.Array, work: WorkTile) -> None:
        def spread(name: str) -> jax.Array:
            axis = AXES[name]
            indices = (work.row, work.column)[axis] + jnp.arange(sums.shape[axis], dtype=jnp.int32)
            values = self.factors[name][...].at[work.matrix, indices].get(mode="clip")
            return jnp.expand_dims(values.astype(F32), 1 - axis)

        self._write_joined(self._results(sums, spread), work)

    def _join(self, join: Join, other_gmem: Ref, results: jax.Array, work: WorkTile) -> jax.Array:
        rows = work.row + jnp.arange(self.tile.m, dtype=jnp.int32)
        others = other_gmem[:, work.member, pl.ds(work.column, self.tile.n)].at[rows].get(mode="clip")
        return join.function(widen(others), widen(results)).astype(results.dtype)

    def _write(self, results: jax.Array, work: WorkTile) -> None:
        @pl.loop(np.int32(0), jnp.minimum(work.end - work.row, self.tile.m))
        def _(row: jax.Array) -> None:
            self.out_gmem[work.row + row, work.member, pl.ds(work.column, self.tile.n)] = results[row]
