"""Arrays with more rows than are real, so that one program serves many numbers of rows. The bridge makes them.

The other rows may hold anything, and so may their results. Quantizers read them as zeros, and products skip them.
"""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.formats.typing import Memory

WITHIN_EXTENT = "_within_extent"  # In the name of a kernel that does not touch the memory of those rows.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)  # It is also part of a `Target`, which `jit` hashes.
class Extent:
    """How much of an axis is real.

    Attributes:
        length: int32 [1]. It is more than half of the axis.
        is_summed: Whether the axis is a product's K, and padded with zeros, rather than x's rows.
    """

    length: Memory
    is_summed: bool = dataclasses.field(default=False, metadata={"static": True})

    def summed(self) -> "Extent":
        return Extent(self.length, is_summed=True)


_offered: contextvars.ContextVar[Extent | None] = contextvars.ContextVar("extent", default=None)


@contextlib.contextmanager
def offering(extent: Extent | None) -> Iterator[None]:
    """For the rows of the one op that is called inside."""
    token = _offered.set(extent)
    try:
        yield
        assert _offered.get() is None, "the op does not know of padding"
    finally:
        _offered.reset(token)


def take() -> Extent | None:
    """Only once, since the ops that this one calls may be given other arrays."""
    extent = _offered.get()
    _offered.set(None)
    return extent


def is_real(shape: tuple[int, ...], extent: Extent) -> jax.Array:
    """[..., 1], for an array of that shape."""
    return (lax.iota(jnp.int32, math.prod(shape[:-1])) < extent.length).reshape(*shape[:-1], 1)


def cleared(x: jax.Array, extent: Extent | None) -> jax.Array:
    """With zero bytes in the rows that are not real."""
    if extent is None:
        return x
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(jnp.where(is_real(x.shape, extent), bits, 0), x.dtype)
