"""`rmsquant`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq.formats.format import BF16, F32
from jaxq.formats.rotation import Rotation
from jaxq.ops import arguments
from jaxq.ops.dispatch import Target, target_for
from jaxq.ops.rows import as_rows
from jaxq.ops.sharded import Axes, over_shards


def rmsquant(
    x: ArrayLike,
    weight: ArrayLike | None,
    permutation: ArrayLike,
    signs: ArrayLike,
    bounds: ArrayLike,
    *,
    rms_eps: float = 1e-6,
    backend: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """RMSNorm, then each row's direction, rotated and coded in 4 bits, and its length. It has no gradient.

    Args:
        x: bf16 [..., D], with D even.
        weight: bf16 [D], the RMSNorm's, or None for no RMSNorm.
        permutation: int32 [D], as in a `Rotation`. An entry out of range counts as D - 1.
        signs: int8 [D], each 1 or -1.
        bounds: f32 [15], ascending. A code is the number of bounds strictly below the value.
        rms_eps: The RMSNorm's epsilon.
        backend: "xla", "triton" or "mosaic"; by default the fastest.

    Returns:
        The codes, packed as uint8 [..., D / 2], and the norms, f32 [...].
    """
    x = arguments.array("x", x, [BF16])
    width = even_width("x", x.shape)
    weight = None if weight is None else arguments.for_each_column("weight", weight, width, [BF16])
    bounds = arguments.shaped("bounds", arguments.array("bounds", bounds, [F32]), (15,), "the bounds between 16 codes")
    rotation, rms_eps = rotation_of(permutation, signs, width), arguments.positive("rms_eps", rms_eps)
    return rmsquant_on(target_for("rmsquant", backend, x), rms_eps, x, weight, rotation, bounds)


def even_width(name: str, shape: tuple[int, ...]) -> int:
    if shape[-1] % 2 or not shape[-1]:
        raise ValueError(f"{name} has shape {shape}, but two codes share a byte; pad the last axis to an even length")
    return shape[-1]


def rotation_of(permutation: Any, signs: Any, width: int) -> Rotation:
    return Rotation(
        arguments.for_each_column("permutation", permutation, width, [jnp.int32]),
        arguments.for_each_column("signs", signs, width, [jnp.int8]),
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def rmsquant_on(target: Target, rms_eps: float, x: jax.Array, *parameters: Any) -> tuple[jax.Array, jax.Array]:
    def shard(_: Axes, x: jax.Array, parameters: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        *leading, width = x.shape
        inputs = lax.stop_gradient((as_rows(x), *parameters))
        packed, norms = target.run("rmsquant", *inputs, rms_eps=rms_eps)
        return packed.reshape(*leading, width // 2), norms.reshape(leading)

    return over_shards(shard, ("*_", "*"), x=(x, "*_"), parameters=(parameters, ""))
