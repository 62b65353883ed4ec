"""Index arithmetic inside a kernel."""

import jax
import numpy as np
from jax import lax

Index = jax.Array | np.int32  # A constant one costs no register.


def divide(index: jax.Array, divisor: int) -> jax.Array:
    """For an index that is not negative, without the instructions that allow for one."""
    is_power = divisor & (divisor - 1) == 0
    return index >> (divisor.bit_length() - 1) if is_power else lax.div(index, np.int32(divisor))


def split(index: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    quotient = divide(index, divisor)
    return quotient, index - quotient * divisor
