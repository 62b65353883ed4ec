"""What turns a tile's sums into results."""

import abc
import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref
from jax.experimental import pallas as pl

from jaxq.formats.dtypes import F32
from jaxq.formats.epilogue import epilogue
from jaxq.gpu.mosaic.epilogue.joins import ADD, SWIGLU, Join
from jaxq.gpu.mosaic.scheduler import WorkTile
from jaxq.gpu.mosaic.tiling import Tiling

AXES = {"row_scale": 0, "column_scale": 1, "bias": 1}  # Of the result, along which each factor varies.

Factors = Mapping[str, Ref]  # Those of `AXES` that a product has.


@dataclasses.dataclass(kw_only=True)
class Epilogue(abc.ABC):
    """One consumer's. It stores `sums * (row_scale * column_scale * gain) + bias`, rounded once."""

    tile: Tiling
    factors: Factors
    out_gmem: Ref
    gain: float = 1.0

    def _has(self, name: str) -> bool:
        return name in self.factors

    @abc.abstractmethod
    def prefetch(self, work: WorkTile) -> None:
        """Before a tile's mainloop, which then hides the latency of its factors."""

    @abc.abstractmethod
    def store(self, sums: jax.Array, work: WorkTile) -> None:
        """After it."""

    def _results(self, sums: jax.Array, spread: Callable[[str], jax.Array]) -> jax.Array:
        """`spread` gives a factor's f32 value for each of the sums."""
        scales = [spread(name) for name in ("row_scale", "column_scale") if self._has(name)]
        scale = functools.reduce(operator.mul, scales or [jnp.float32(1)])
        scale = scale if self.gain == 1 else scale * np.float32(self.gain)
        return epilogue(sums.astype(F32), scale, spread("bias") if self._has("bias") else None, self.out_gmem.dtype)


@dataclasses.dataclass(kw_only=True)
class JoiningEpilogue(Epilogue):
    """One that can also end with a `Join`, for a 16-bit result.

    Attributes:
        residual_gmem: Is added to the result, whose shape it has.
        is_gated: Whether tiles come in `PairScheduler`'s pairs. The gate is stored, and SwiGLU then overwrites it.
    """

    residual_gmem: Ref | None = None
    is_gated: bool = False

    def _write_joined(self, results: jax.Array, work: WorkTile) -> None:
        if self.is_gated:
            pl.when(work.matrix == 0)(lambda: self._write(results, work))
            pl.when(work.matrix == 1)(lambda: self._write(self._join(SWIGLU, self.out_gmem, results, work), work))
        else:
            residual = self.residual_gmem
            self._write(results if residual is None else self._join(ADD, residual, results, work), work)

    @abc.abstractmethod
    def _join(self, join: Join, other_gmem: Ref, results: jax.Array, work: WorkTile) -> jax.Array: ...

    @abc.abstractmethod
    def _write(self, results: jax.Array, work: WorkTile) -> None: ...
