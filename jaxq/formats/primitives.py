"""The few operations whose implementation, though never whose result, differs by back end."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxq.formats import ieee, minifloat

Binary = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Primitives:
    """Correctly rounded operations on f32, subnormals included.

    Attributes:
        widen: A narrower float as f32.
        narrow: f32 to the nearest value of a type, saturating.
        multiply: A product whose first factor has at most six significant bits.
        divide: Any quotient.
        divide_by_scale: Finite values over a positive divisor that many of them share. A quotient far outside
            FP8's range need only stay outside it, with its sign; unless `bounded`, it may also be NaN.
        line_of_magnitude: `|x| * slope + offset`, for constants of which the slope is a power of two.
    """

    widen: Callable[[jax.Array], jax.Array]
    narrow: Callable[[jax.Array, np.dtype], jax.Array]
    multiply: Binary
    divide: Binary
    divide_by_scale: Callable[..., jax.Array]
    line_of_magnitude: Callable[[jax.Array, float, float], jax.Array]


# Right under XLA, in the Pallas interpreter and through Triton.
PORTABLE = Primitives(
    widen=minifloat.widen,
    narrow=minifloat.narrow,
    multiply=ieee.multiply,
    divide=ieee.divide,
    divide_by_scale=lambda x, scale, *, bounded: ieee.divide(x, scale),
    line_of_magnitude=lambda x, slope, offset: abs(x) * slope + offset,
)
