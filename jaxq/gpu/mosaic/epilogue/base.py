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

from jaxq.formats.dtypes import F32
from jaxq.formats.epilogue import epilogue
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

    @abc.abstractmethod
    def prefetch(self, work: WorkTile) -> None:
        """Before a tile's mainloop, which then hides the latency of its factors."""

    @abc.abstractmethod
    def store(self, sums: jax.Array, work: WorkTile) -> None:
        """After it."""

    def _results(self, sums: jax.Array, spread: Callable[[str], jax.Array]) -> jax.Array:
        """`spread` gives a factor's f32 value for each of the sums."""
        scales = [spread(name) for name in ("row_scale", "column_scale") if name in self.factors]
        scale = functools.reduce(operator.mul, scales or [jnp.float32(1)])
        scale = scale if self.gain == 1 else scale * np.float32(self.gain)
        return epilogue(
            sums.astype(F32), scale, spread("bias") if "bias" in self.factors else None, self.out_gmem.dtype
        )
