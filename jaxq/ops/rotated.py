"""`quantize_rotated` and `dequantize_rotated`."""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq.formats.bits import infinity_to_nan
from jaxq.formats.codebook import lloyd_max
from jaxq.formats.format import BF16, F32
from jaxq.formats.minifloat import narrow
from jaxq.formats.rotation import RotatedArray, Rotation
from jaxq.ops import arguments
from jaxq.ops.dispatch import target_for
from jaxq.ops.rmsquant import even_width, rmsquant_on, rotation_of
from jaxq.ops.rows import as_rows
from jaxq.ops.sharded import Axes, over_shards
from jaxq.reference.rotated import decode


def quantize_rotated(
    x: ArrayLike,
    rotation: Rotation | None = None,
    *,
    norm_weight: ArrayLike | None = None,
    rms_eps: float = 1e-6,
    backend: str | None = None,
) -> RotatedArray:
    """`rmsquant` with the Lloyd-Max codebook, for weights and activations alike. It needs no calibration.

    Args:
        x: [..., D], with D even.
        rotation: By default `Rotation.from_seed(D)`. The operands of a product must have the same one.
        norm_weight: [D]. If given, an RMSNorm with this weight comes first.
        rms_eps: That RMSNorm's epsilon.
        backend: "xla", "triton" or "mosaic"; by default the fastest.
    """
    x = arguments.array("x", x)
    width = even_width("x", x.shape)
    rotation = _checked_rotation(Rotation.from_seed(width) if rotation is None else rotation, width)
    norm_weight = None if norm_weight is None else arguments.for_each_column("norm_weight", norm_weight, width)
    target, rms_eps = target_for("quantize_rotated", backend, x), arguments.positive("rms_eps", rms_eps)
    codes, norms = rmsquant_on(target, rms_eps, x, norm_weight, rotation, lloyd_max(width).bounds)
    return RotatedArray(codes, norms, *rotation)


def dequantize_rotated(q: RotatedArray, dtype: DTypeLike = BF16) -> jax.Array:
    """The rows that `q` stands for, rotated back and rounded to `dtype`, saturating."""
    return _dequantize(arguments.dtype("dtype", dtype), checked("q", q))


@functools.partial(jax.jit, static_argnums=0)
def _dequantize(dtype: np.dtype[Any], q: RotatedArray) -> jax.Array:
    def shard(_: Axes, codes: jax.Array, norms: jax.Array, rotation: Rotation) -> jax.Array:
        values = decode(RotatedArray(as_rows(codes), lax.stop_gradient(norms).ravel(), *rotation))
        return narrow(infinity_to_nan(values), dtype).reshape(*norms.shape, values.shape[1])

    return over_shards(shard, "*_", codes=(q.codes, "*_"), norms=(q.norms, "*"), rotation=(q.rotation, ""))


def checked(name: str, q: Any) -> RotatedArray:
    if not isinstance(q, RotatedArray):
        raise TypeError(f"{name} is a {type(q).__name__}; pass a RotatedArray, from jaxq.quantize_rotated")
    codes = arguments.array(f"{name}.codes", q.codes, [np.uint8])
    norms = arguments.array(f"{name}.norms", q.norms, [F32], min_ndim=0)
    arguments.shaped(f"{name}.norms", norms, codes.shape[:-1], "one value for each row of the codes")
    return RotatedArray(codes, norms, *_checked_rotation(q.rotation, even_width(name, q.shape)))


def _checked_rotation(rotation: Any, width: int) -> Rotation:
    """Its values are checked if they are visible."""
    if not isinstance(rotation, Rotation):
        raise TypeError(f"rotation is a {type(rotation).__name__}; pass jaxq.Rotation.from_seed({width}, seed)")
    converted = rotation_of(*rotation, width)
    if all(map(arguments.is_visible, rotation)):
        permutation, signs = map(np.asarray, rotation)
        if (missing := np.flatnonzero(~np.isin(np.arange(width), permutation))).size:
            raise ValueError(f"permutation lacks {missing[0]}, but must hold each of 0 to {width - 1}")
        if (wrong := signs[np.abs(signs) != 1]).size:
            raise ValueError(f"signs holds {wrong[0]}, but its values must be 1 or -1")
    return converted
