"""`rmsquant`."""

import functools
import math
import numbers

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq.formats.format import BF16, F32
from jaxq.ops import arguments
from jaxq.ops.dispatch import Target, target_for
from jaxq.ops.rows import as_rows
from jaxq.ops.sharded import Axes, over_shards


def rmsquant(
    x: ArrayLike,
    weight: ArrayLike,
    permutation: ArrayLike,
    signs: ArrayLike,
    bounds: ArrayLike,
    *,
    rms_eps: float = 1e-6,
    backend: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """RMSNorm, then each row's direction, rotated and coded in 4 bits, and its length. It has no gradient.

    Args:
        x: bf16 [..., D], with D a power of two.
        weight: bf16 [D], the RMSNorm's.
        permutation: int32 [D]. An entry out of range counts as D - 1.
        signs: int8 [D], each 1 or -1.
        bounds: f32 [15], ascending. A code is the number of bounds strictly below the value.
        rms_eps: The RMSNorm's epsilon.
        backend: "xla" or "triton"; by default the fastest.

    Returns:
        The codes, packed as uint8 [..., D / 2], and the norms, f32 [...].
    """
    x = arguments.array("x", x, [BF16])
    width = x.shape[-1]
    if width < 2 or width.bit_count() != 1:
        raise ValueError(
            f"x has shape {x.shape}, but the Hadamard transform needs a last axis that is a power of two, 2 or more"
        )
    weight, permutation, signs = (
        arguments.shaped(name, arguments.array(name, value, [dtype]), (width,), "one value for each column of x")
        for name, value, dtype in (
            ("weight", weight, BF16),
            ("permutation", permutation, jnp.int32),
            ("signs", signs, jnp.int8),
        )
    )
    bounds = arguments.shaped("bounds", arguments.array("bounds", bounds, [F32]), (15,), "the bounds between 16 codes")
    if not isinstance(rms_eps, numbers.Real) or not 0 < rms_eps < math.inf:
        raise ValueError(f"rms_eps is {rms_eps!r}, but must be a positive, finite Python number")
    return _rmsquant(target_for("rmsquant", backend, x), float(rms_eps), x, weight, permutation, signs, bounds)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rmsquant(target: Target, rms_eps: float, x: jax.Array, *parameters: jax.Array) -> tuple[jax.Array, jax.Array]:
    def shard(_: Axes, x: jax.Array, parameters: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        *leading, width = x.shape
        inputs = lax.stop_gradient((as_rows(x), *parameters))
        packed, norms = target.run("rmsquant", *inputs, rms_eps=rms_eps)
        return packed.reshape(*leading, width // 2), norms.reshape(leading)

    return over_shards(shard, ("*_", "*"), x=(x, "*_"), parameters=(parameters, ""))
