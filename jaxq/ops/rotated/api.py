"""The public functions on rotated rows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq.formats.bits import infinity_to_nan
from jaxq.formats.codebook import lloyd_max
from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.minifloat import narrow
from jaxq.formats.rotation import RotatedArray, Rotation
from jaxq.formats.typing import PyTree
from jaxq.ops.matmul.gradient import smooth_linear
from jaxq.ops.rotated import reference
from jaxq.ops.rotated.reference import Coded, decode, rms_norm
from jaxq.runtime import arguments
from jaxq.runtime.dispatch import Target, target_for
from jaxq.runtime.gradients import straight_through
from jaxq.runtime.partitioning import Axes, over_shards
from jaxq.runtime.shapes import as_rows

_LONGEST_SUM = 2**17  # Of products of int8 levels, in int32.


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
    """Applies RMSNorm, rotates each row, and codes its direction in 4 bits, with bounds of your own between the codes.

    `quantize_rotated` is the same with jaxq's codebook, and is what `rotated_linear` needs. There is no gradient.

    Args:
        x: bf16 `[..., D]`, with D even.
        weight: The RMSNorm's, bf16 `[D]`, or None for no RMSNorm.
        permutation: int32 `[D]`, as in a `Rotation`. An entry out of range counts as D - 1.
        signs: int8 `[D]`, each 1 or -1.
        bounds: f32 `[15]`, ascending. A code is the number of bounds strictly below the value.
        rms_eps: The RMSNorm's epsilon.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        The codes, packed as uint8 `[..., D / 2]`, and the rows' lengths, f32 `[...]`.

    Example:
        ```python
        x, (permutation, signs) = jnp.ones((4, 32), jnp.bfloat16), jaxq.Rotation.from_seed(32)
        codes, norms = jaxq.rmsquant(x, None, permutation, signs, jnp.linspace(-0.4, 0.4, 15))
        ```
    """
    x = arguments.array("x", x, [BF16])
    width = _even_width("x", x.shape)
    weight = None if weight is None else arguments.for_each_column("weight", weight, width, [BF16])
    bounds = arguments.shaped("bounds", arguments.array("bounds", bounds, [F32]), (15,), "the bounds between 16 codes")
    rotation, rms_eps = _rotation_of(permutation, signs, width), arguments.positive("rms_eps", rms_eps)
    return _rmsquant_on(target_for("rmsquant", backend, x), rms_eps, x, weight, rotation, bounds)


def _even_width(name: str, shape: tuple[int, ...]) -> int:
    if shape[-1] % 2 or not shape[-1]:
        raise ValueError(f"{name} has shape {shape}, but two codes share a byte; pad the last axis to an even length")
    return shape[-1]


def _rotation_of(permutation: ArrayLike, signs: ArrayLike, width: int) -> Rotation:
    return Rotation(
        arguments.for_each_column("permutation", permutation, width, [jnp.int32]),
        arguments.for_each_column("signs", signs, width, [jnp.int8]),
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rmsquant_on(target: Target, rms_eps: float, x: jax.Array, *parameters: PyTree) -> tuple[jax.Array, jax.Array]:
    def shard(_: Axes, x: jax.Array, parameters: tuple[PyTree, ...]) -> tuple[jax.Array, jax.Array]:
        *leading, width = x.shape
        inputs: PyTree = lax.stop_gradient((as_rows(x), *parameters))
        packed, norms = target.run(reference.rmsquant, *inputs, rms_eps=rms_eps)
        return packed.reshape(*leading, width // 2), norms.reshape(leading)

    return over_shards(shard, ("*_", "*"), target, x=(x, "*_"), parameters=(parameters, ""))


def quantize_rotated(
    x: ArrayLike,
    rotation: Rotation | None = None,
    *,
    norm_weight: ArrayLike | None = None,
    rms_eps: float = 1e-6,
    backend: str | None = None,
) -> RotatedArray:
    """Rotates each row at random and codes it in 4 bits, for `rotated_linear`. It needs no calibration.

    The rotation makes a row's values nearly Gaussian, so that one codebook, `lloyd_max`, fits weights and activations.

    Args:
        x: `[..., D]`, with D even.
        rotation: By default `Rotation.from_seed(D)`. The operands of a product must have the same one.
        norm_weight: `[D]`. If given, an RMSNorm with this weight comes first.
        rms_eps: That RMSNorm's epsilon.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        A `RotatedArray` of x's shape.

    Example:
        ```python
        q = jaxq.quantize_rotated(jnp.ones((8, 32)), jaxq.Rotation.from_seed(32, seed=1))
        ```
    """
    x = arguments.array("x", x)
    width = _even_width("x", x.shape)
    rotation = _checked_rotation(Rotation.from_seed(width) if rotation is None else rotation, width)
    norm_weight = None if norm_weight is None else arguments.for_each_column("norm_weight", norm_weight, width)
    target, rms_eps = target_for("quantize_rotated", backend, x), arguments.positive("rms_eps", rms_eps)
    codes, norms = _rmsquant_on(target, rms_eps, x, norm_weight, rotation, lloyd_max(width).bounds)
    return RotatedArray(codes, norms, *rotation)


def dequantize_rotated(q: RotatedArray, dtype: DTypeLike = BF16) -> jax.Array:
    """Decodes a `RotatedArray`, and rotates its rows back.

    Args:
        q: What to decode.
        dtype: f32, f16 or bf16. Values beyond its range saturate.

    Returns:
        An array of q's shape.

    Example:
        ```python
        values = jaxq.dequantize_rotated(jaxq.quantize_rotated(jnp.ones((8, 32))))
        ```
    """
    return _dequantize_rotated(arguments.dtype("dtype", dtype), _checked("q", q))


@functools.partial(jax.jit, static_argnums=0)
def _dequantize_rotated(dtype: np.dtype, q: RotatedArray) -> jax.Array:
    def shard(_: Axes, codes: jax.Array, norms: jax.Array, rotation: Rotation) -> jax.Array:
        values = decode(RotatedArray(as_rows(codes), lax.stop_gradient(norms).ravel(), *rotation))
        return narrow(infinity_to_nan(values), dtype).reshape(*norms.shape, values.shape[1])

    return over_shards(shard, "*_", codes=(q.codes, "*_"), norms=(q.norms, "*"), rotation=(q.rotation, ""))


def _checked(name: str, q: object) -> RotatedArray:
    if not isinstance(q, RotatedArray):
        raise TypeError(f"{name} is a {type(q).__name__}; pass a RotatedArray, from jaxq.quantize_rotated")
    codes = arguments.array(f"{name}.codes", q.codes, [np.uint8])
    norms = arguments.array(f"{name}.norms", q.norms, [F32], min_ndim=0)
    arguments.shaped(f"{name}.norms", norms, codes.shape[:-1], "one value for each row of the codes")
    return RotatedArray(codes, norms, *_checked_rotation(q.rotation, _even_width(name, q.shape)))


def _checked_rotation(rotation: object, width: int) -> Rotation:
    """Its values are checked if they are visible."""
    if not isinstance(rotation, Rotation):
        raise TypeError(f"rotation is a {type(rotation).__name__}; pass jaxq.Rotation.from_seed({width}, seed)")
    converted = _rotation_of(*rotation, width)
    if all(map(arguments.is_visible, rotation)):
        permutation, signs = map(np.asarray, rotation)
        if (missing := np.flatnonzero(~np.isin(np.arange(width), permutation))).size:
            raise ValueError(f"permutation lacks {missing[0]}, but must hold each of 0 to {width - 1}")
        if (wrong := signs[np.abs(signs) != 1]).size:
            raise ValueError(f"signs holds {wrong[0]}, but its values must be 1 or -1")
    return converted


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
    """Computes `x @ w.T + bias` with both operands in rotated 4-bit codes, after an RMSNorm if you give its weight.

    The sum is exact, on the int8 tensor cores. Gradients pass straight through x's rounding, to x, the norm's weight
    and the bias.

    Args:
        x: `[..., K]`. Floating point is coded on the way in, with w's rotation. A `RotatedArray` must have that
            rotation: another raises or, under `jit`, gives NaN.
        w: `[N, K]`, from `quantize_rotated`. K is at most 131072.
        bias: `[N]`.
        norm_weight: `[K]`. Without it there is no RMSNorm.
        rms_eps: The RMSNorm's epsilon.
        out_dtype: f32, f16 or bf16. By default x's type, or bf16 if x is a `RotatedArray`.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        `[..., N]`.

    Example:
        ```python
        w = jaxq.quantize_rotated(jnp.ones((8, 32)))
        y = jaxq.rotated_linear(jnp.ones((4, 32)), w, norm_weight=jnp.ones(32))  # [4, 8]
        ```
    """
    given: PyTree = x, w
    x, w = _checked("x", x) if isinstance(x, RotatedArray) else arguments.array("x", x), _checked("w", w)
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
    target = target_for("rotated_linear", backend, x, w)
    return _rotated_linear(target, *options, x, w, arguments.bias_for(bias, w), norm_weight)


def _refuse_other_rotation(x: RotatedArray, w: RotatedArray) -> None:
    is_visible = all(map(arguments.is_visible, (*x.rotation, *w.rotation)))
    if is_visible and not all(map(np.array_equal, x.rotation, w.rotation)):
        raise ValueError("x and w have different rotations, which do not cancel; quantize x with w.rotation")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _rotated_linear(
    target: Target,
    rms_eps: float,
    out_dtype: np.dtype,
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
        coded = _rmsquant_on(quantizer, rms_eps, x, norm_weight, w.rotation, lloyd_max(w.shape[1]).bounds)

    def shard(
        _: Axes,
        x: jax.Array | None,
        coded: Coded,
        w: Coded,
        bias: jax.Array | None,
        norm_weight: jax.Array | None,
        rotation: Rotation,
    ) -> jax.Array:
        rows, w = lax.stop_gradient(((as_rows(coded[0]), coded[1].ravel()), w))
        y = target.run(reference.codebook_linear, rows, w, lax.stop_gradient(bias), out_dtype=out_dtype)
        values = decode(RotatedArray(*rows, *rotation)) if x is None else as_rows(x).astype(F32)
        values = values if norm_weight is None else rms_norm(values, norm_weight.astype(F32), rms_eps)
        smooth = smooth_linear(values, values, decode(RotatedArray(*w, *rotation)), bias, None)
        return straight_through(y, smooth).reshape(*coded[1].shape, y.shape[1])

    return over_shards(
        shard,
        "*n",
        target,
        x=(None if isinstance(x, RotatedArray) else x, "*_"),
        coded=(coded, ("*_", "*")),
        w=((w.codes, w.norms), ("n_", "n")),
        bias=(bias, "n"),
        norm_weight=(norm_weight, ""),
        rotation=(w.rotation, ""),
    )
