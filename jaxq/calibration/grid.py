"""The scales that each block of a matrix may have, and rounding under them."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import blocks, scales
from jaxq.formats.bits import infinity_to_nan
from jaxq.formats.dtypes import E4M3, E8M0, F32, INT4
from jaxq.formats.format import Format
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import QArray
from jaxq.ops.quantize.reference import parts

# From the rule's own scale, which comes first and so wins ties. E4M3 has eight steps to an octave, and E8M0 one.
_EIGHTHS, _OCTAVES = np.array([*range(8), -1, -2, -3, -4], np.int32), np.array([0, 1, -1], np.int32)
_CLIPPINGS = np.array([1, 2, *range(-1, -10, -1)]) / 20
_FINITE_BYTES = {E4M3: (1, 126), E8M0: (0, 254)}
_SMALLEST = np.finfo(F32).smallest_normal


@dataclasses.dataclass(frozen=True)
class Grid:
    """Of a matrix.

    Attributes:
        nearest: The matrix as `quantize` rounds it.
        candidates: [count, blocks down, blocks across]: scales as they are stored, with E8M0 as bytes.
    """

    nearest: QArray
    candidates: jax.Array

    @classmethod
    def around(cls, nearest: QArray) -> Self:
        own, dtype = parts(nearest)[1][None], nearest.format.scale_dtype
        if nearest.format.has_wide_scales:
            # An integer's best scale lies below the rule's, and a float's values repeat within an octave.
            octaves = _CLIPPINGS if nearest.format.element == INT4 else _EIGHTHS[1:] / 8
            others = PORTABLE.widen(own) * np.exp2(octaves[:, None, None]).astype(F32)
            others = others if dtype == F32 else PORTABLE.narrow(others, dtype)
        else:
            steps = (_EIGHTHS if dtype == E4M3 else _OCTAVES)[1:, None, None]
            stepped = lax.bitcast_convert_type(own, jnp.uint8).astype(jnp.int32) + steps
            others = lax.bitcast_convert_type(jnp.clip(stepped, *_FINITE_BYTES[dtype]).astype(jnp.uint8), own.dtype)
        return cls(nearest, jnp.concatenate([own, others]))

    @property
    def format(self) -> Format:
        return self.nearest.format

    @property
    def multipliers(self) -> jax.Array:
        """The candidates in f32, with any global scale."""
        global_scale = self.nearest.global_scale
        return scales.multiplier(self.candidates, global_scale, self.format, PORTABLE)

    def only(self, choices: jax.Array) -> Self:
        """With one of each block's candidates."""
        return dataclasses.replace(self, candidates=jnp.take_along_axis(self.candidates, choices[None], 0))

    def rounded(self, values: jax.Array, multiplier: jax.Array) -> jax.Array:
        """Quickly, and only good enough to compare errors."""
        element = self.format.codes
        scaled = jnp.where(multiplier < _SMALLEST, 0, values / multiplier)
        return element.decode(element.encode(scaled, scaled, jnp.bool_(True), PORTABLE), PORTABLE) * multiplier

    def quantized(self, values: jax.Array) -> QArray:
        """Exactly, under the first candidates."""
        element, split = self.format.codes, blocks.split(values, self.format.block)
        multiplier = jnp.expand_dims(self.multipliers[0], blocks.WITHIN_BLOCK)
        scaled = PORTABLE.divide(infinity_to_nan(split), multiplier)
        codes = blocks.join(element.encode(scaled, split, jnp.isfinite(multiplier), PORTABLE), values.shape)
        block_scales = lax.bitcast_convert_type(self.candidates[0], self.format.scale_dtype)
        return dataclasses.replace(self.nearest, codes=element.pack(codes), scales=block_scales)


def best(losses: jax.Array) -> jax.Array:
    """Along the first axis. Where no loss is a number, the first."""
    return jnp.argmin(jnp.where(jnp.isnan(losses), jnp.inf, losses), 0).astype(jnp.int32)
