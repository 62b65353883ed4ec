"""`lossless_twin`."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxq.formats.bits import INFINITY, magnitude, to_bits, unfolded
from jaxq.formats.format import Format
from jaxq.formats.minifloat import widen
from jaxq.formats.qarray import QArray
from jaxq.ops.dequantize import dequantize
from jaxq.ops.quantize import quantize


def lossless_twin(
    w: ArrayLike, format: str | Format = "fp8_32x32", *, backend: str | None = None
) -> tuple[QArray, jax.Array]:
    """Recovers the codes of a weight that was once quantized and has since been widened, to halve the bytes read.

    Returns:
        `quantize(w, format)`, and a boolean scalar: whether that decodes to w itself. The codes and scales need not
        be the original ones. With NaN or infinity it is False.
    """
    q = quantize(w, format, backend=backend)
    return q, _equal(unfolded(jnp.asarray(w)), dequantize(q, backend=backend))


@jax.jit
def _equal(w: jax.Array, decoded: jax.Array) -> jax.Array:
    """On bits, since a CPU would count subnormals as zero."""
    return jnp.all((to_bits(widen(w)) == to_bits(widen(decoded))) & (magnitude(widen(w)) < INFINITY))
