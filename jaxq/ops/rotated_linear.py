"""`rotated_linear`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq.formats.codebook import lloyd_max
from jaxq.formats.format import F32
from jaxq.formats.rotation import RotatedArray, Rotation
from jaxq.ops import arguments
from jaxq.ops.dispatch import Target, target_for
from jaxq.ops.rmsquant import rmsquant_on
from jaxq.ops.rotated import checked
from jaxq.ops.rows import as_rows
from jaxq.ops.sharded import Axes, over_shards, warn_of_auto_axes
from jaxq.reference.gradients import straight_through
from jaxq.reference.linear import smooth_linear
from jaxq.reference.rmsquant import rms_norm
from jaxq.reference.rotated import Coded, decode

_LONGEST_SUM = 2**17  # Of products of int8 levels, in int32.


def rotated_linear(
    x: ArrayLike | RotatedArray,
    w: RotatedArray,
    bias: ArrayLike | None = None,
    *,
    norm_weight: ArrayLike | None = None,
    rms_eps: float = 1e-6,
    out_dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`RMSNorm(x) @ w.T + bias` with both operands in 4 bits, summed exactly on the int8 tensor cores.

    Gradients pass straight through x's rounding, to x, the norm's weight and the bias.

    Args:
        x: [..., K]. Floating point is coded on the way in, with w's rotation. A `RotatedArray` must have that
            rotation: another raises or, under `jit`, gives NaN.
        w: [N, K], from `quantize_rotated`. K is at most 131072.
        bias: [N].
        norm_weight: [K]. Without it there is no RMSNorm.
        rms_eps: The RMSNorm's epsilon.
        out_dtype: By default x's type, or bf16 for a `RotatedArray`.
        backend: "xla", "triton" or "mosaic"; by default the fastest.
    """
    given = x, w
    x, w = checked("x", x) if isinstance(x, RotatedArray) else arguments.array("x", x), checked("w", w)
    arguments.weight_for(x, w)
    if w.shape[1] > _LONGEST_SUM:
        raise ValueError(f"w has shape {w.shape}, but int32 holds sums of at most {_LONGEST_SUM} products; split K")
    if isinstance(x, RotatedArray):
        if norm_weight is not None:
            raise TypeError("x is already quantized; pass norm_weight to quantize_rotated")
        _refuse_other_rotation(*given)
    elif norm_weight is not None:
        norm_weight = arguments.for_each_column("norm_weight", norm_weight, w.shape[1])
    options = arguments.positive("rms_eps", rms_eps), arguments.out_dtype_for(out_dtype, x)
    warn_of_auto_axes("rotated_linear", backend, w)
    target = target_for("rotated_linear", backend, x, w)
    return _rotated_linear(target, *options, x, w, arguments.bias_for(bias, w), norm_weight)


def _refuse_other_rotation(x: Any, w: Any) -> None:
    is_visible = all(map(arguments.is_visible, (*x.rotation, *w.rotation)))
    if is_visible and not all(map(np.array_equal, x.rotation, w.rotation)):
        raise ValueError("x and w have different rotations, which do not cancel; quantize x with w.rotation")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _rotated_linear(
    target: Target,
    rms_eps: float,
    out_dtype: np.dtype[Any],
    x: jax.Array | RotatedArray,
    w: RotatedArray,
    bias: jax.Array | None,
    norm_weight: jax.Array | None,
) -> jax.Array:
    if isinstance(x, RotatedArray):
        agrees = jnp.all((x.permutation == w.permutation) & (x.signs == w.signs))
        coded = x.codes, x.norms * jnp.where(agrees, np.float32(1), np.float32(np.nan))
    else:
        quantizer = dataclasses.replace(target, op="quantize_rotated")
        coded = rmsquant_on(quantizer, rms_eps, x, norm_weight, w.rotation, lloyd_max(w.shape[1]).bounds)

    def shard(_: Axes, x: Any, coded: Coded, w: Coded, bias: Any, norm_weight: Any, rotation: Rotation) -> jax.Array:
        rows, w = lax.stop_gradient(((as_rows(coded[0]), coded[1].ravel()), w))
        y = target.run("codebook_linear", rows, w, lax.stop_gradient(bias), out_dtype=out_dtype)
        values = decode(RotatedArray(*rows, *rotation)) if x is None else as_rows(x).astype(F32)
        values = values if norm_weight is None else rms_norm(values, norm_weight.astype(F32), rms_eps)
        smooth = smooth_linear(values, values, decode(RotatedArray(*w, *rotation)), bias, None)
        return straight_through(y, smooth).reshape(*coded[1].shape, y.shape[1])

    return over_shards(
        shard,
        "*n",
        x=(None if isinstance(x, RotatedArray) else x, "*_"),
        coded=(coded, ("*_", "*")),
        w=((w.codes, w.norms), ("n_", "n")),
        bias=(bias, "n"),
        norm_weight=(norm_weight, ""),
        rotation=(w.rotation, ""),
    )
