"""A layer's forward and backward passes as pure functions, for frameworks that do their own differentiation."""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.sharding import Names
from jaxq.formats.typing import AnyArray, PyTree
from jaxq.runtime import arguments
from jaxq.runtime.dispatch import Target, target_for
from jaxq.runtime.partitioning import Axes, over_shards, shared_maximum, warn_of_auto_axes
from jaxq.runtime.shapes import as_rows
from jaxq.training import emulated, fp8
from jaxq.training.recipes import Recipe, get_recipe

SAVED_NAMES = ("jaxq_x", "jaxq_w", "jaxq_amaxes")  # Of the fields of a `Saved`, for `jax.checkpoint`'s policies.


class Saved(NamedTuple):
    """What the backward pass needs, as arrays alone.

    Attributes:
        x: None, or the codes, scales and global scale of x, or with an FP8 recipe of its transpose. An x that the
            recipe does not round stands in for its codes.
        w: The same for w.
        amaxes: None, or if scales were given, f32 [2].
    """

    x: PyTree
    w: PyTree
    amaxes: AnyArray


def forward(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    recipe: str | Recipe = "fp8",
    transposed: bool = False,
    scales: jax.Array | None = None,
    wants: tuple[bool, bool] = (True, True),
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> tuple[jax.Array, Saved]:
    """`x @ w.T + bias` in x's type, and what `backward` needs.

    Args:
        x: [..., K].
        w: [N, K].
        bias: [N].
        recipe: A name or a `Recipe`.
        transposed: w is [K, N], and the product is `x @ w`.
        scales: For a per-tensor recipe, f32 [3]: those of x, w and the gradient, as from `scales_of`.
        wants: Whether `backward` is to find the gradients of x and of w.
        axis_name: The `shard_map` axes over which x's rows are split, and so amaxes are shared.
        backend: "xla", "triton" or "mosaic"; by default the fastest.
    """
    recipe = get_recipe(recipe)
    x = arguments.quantizable(x, recipe.activation) if recipe.activation else arguments.array("x", x)
    w, (n, k) = _checked_weight(w, recipe, transposed)
    if k != x.shape[-1]:
        raise ValueError(
            f"x has shape {x.shape} and w {w.shape}, but w must be {_layout(transposed)} with K = {x.shape[-1]}"
        )
    if bias is not None:
        bias = arguments.shaped("bias", arguments.array("bias", bias), (n,), "one value for each of w's outputs")
    warn_of_auto_axes("training", backend, w)
    target = target_for("training.forward", backend, x, w)
    wants = bool(wants[0]), bool(wants[1])
    y, saved = _forward(
        target, recipe, _names(axis_name), wants, bool(transposed), x, w, bias, _checked(scales, recipe)
    )
    return y, Saved(
        *(
            jax.tree.map(functools.partial(checkpoint_name, name=name), field)
            for name, field in zip(SAVED_NAMES, saved, strict=True)
        )
    )


def backward(
    saved: Saved,
    g: ArrayLike,
    *,
    recipe: str | Recipe = "fp8",
    w_dtype: DTypeLike,
    transposed: bool = False,
    scales: jax.Array | None = None,
    key: jax.Array | None = None,
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> tuple[jax.Array | None, jax.Array | None, jax.Array, jax.Array | None]:
    """The gradients of x and w if `forward` was told to want them, the bias's in f32, and the amaxes for `recorded`.

    `g` is the result's gradient, and `key` is for a recipe that rounds stochastically. With `transposed`, w's
    gradient is [K, N]. With `axis_name`, the gradients are this shard's alone.
    """
    recipe, g = get_recipe(recipe), arguments.array("g", g)
    if recipe.stochastic and key is None:
        raise ValueError("the recipe rounds stochastically; pass a key")
    target = target_for("training.backward", backend, g)
    w_dtype = arguments.dtype("w_dtype", w_dtype)
    return _backward(
        target, recipe, _names(axis_name), bool(transposed), w_dtype, saved, g, _checked(scales, recipe), key
    )


def quantized_weight(
    w: ArrayLike, recipe: str | Recipe, *, transposed: bool = False, scales: jax.Array | None = None
) -> QArray:
    """Exactly the weight that `forward` multiplies by, for `jaxq.save`. It is [N, K], even if w is `transposed`."""
    recipe = get_recipe(recipe)
    w, given = _checked_weight(w, recipe, transposed)[0], _checked(scales, recipe)
    return _quantized_weight(target_for("training.quantized_weight", None, w), recipe, bool(transposed), w, given[1])


def _checked_weight(w: ArrayLike, recipe: Recipe, transposed: bool) -> tuple[jax.Array, tuple[int, int]]:
    """With its N and K."""
    w = arguments.array("w", w)
    if w.ndim != 2:
        raise ValueError(f"w has shape {w.shape}, but must be {_layout(transposed)}")
    n, k = w.shape[::-1] if transposed else w.shape
    if k % recipe.weight.codes_per_byte:
        raise ValueError(
            f"w has shape {w.shape}, but {recipe.weight.name} packs two codes to a byte; pad K to an even length"
        )
    return w, (n, k)


def _layout(transposed: bool) -> str:
    return "[K, N] = [in, out]" if transposed else "[N, K] = [out, in]"


def _checked(scales: jax.Array | None, recipe: Recipe) -> list[jax.Array | None]:
    if scales is None:
        if recipe.history:
            raise ValueError("the recipe's scales come from a history; pass its state, from jaxq.training.new_state")
        return [None] * 3
    if not all(each and each.per_tensor for each in (recipe.activation, recipe.weight, recipe.gradient)):
        raise ValueError("scales are those of whole tensors, which the recipe does not have; leave them out")
    return list(arguments.shaped("scales", arguments.array("scales", scales, (F32,)), (3,), "x's, w's and g's"))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _quantized_weight(
    target: Target, recipe: Recipe, transposed: bool, w: jax.Array, scale: jax.Array | None
) -> QArray:
    def shard(_: Axes, w: jax.Array, scale: jax.Array | None) -> QArray | None:
        if recipe.on_fp8_cores:
            return fp8.cast_weight(target, recipe, transposed, w, (recipe.weight, None), scale)[0]
        return emulated.quantized_weight(target, w.T if transposed else w, recipe.weight)

    return over_shards(shard, "", w=(w, ""), scales=(scale, ""))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _forward(
    target: Target,
    recipe: Recipe,
    outer: Names,
    wants: tuple[bool, bool],
    transposed: bool,
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    given: list[jax.Array | None],
) -> tuple[jax.Array, Saved]:
    def shard(
        axes: Axes, x: jax.Array, w: jax.Array, bias: jax.Array | None, given: list[jax.Array | None]
    ) -> tuple[jax.Array, Saved]:
        axes.keep_rows("x", x.shape, _rows_in_a_block(recipe))
        rows, batch = as_rows(x), outer + axes("*")
        amaxes: list[jax.Array | None] = [None]
        saved_x: Operand | None
        if recipe.on_fp8_cores:
            y, saved_x, saved_w, amaxes = fp8.forward(target, recipe, batch, wants, transposed, rows, w, bias, given)
        else:
            y, saved_x, saved_w = emulated.forward(target, recipe, batch, rows, w.T if transposed else w, bias)
        x_parts, w_parts = _parts(saved_x if wants[1] else None), _parts(saved_w if wants[0] else None)
        saved = Saved(x_parts, w_parts, None if amaxes[0] is None else shared_maximum(jnp.array(amaxes), batch))
        return y.reshape(*x.shape[:-1], y.shape[1]), saved

    results = "*_", _labels(recipe, wants[1])
    return over_shards(shard, results, x=(x, "*_"), w=(w, ""), bias=(bias, ""), scales=(given, ""))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _backward(
    target: Target,
    recipe: Recipe,
    outer: Names,
    transposed: bool,
    w_dtype: np.dtype,
    saved: Saved,
    g: jax.Array,
    given: list[jax.Array | None],
    key: jax.Array | None,
) -> tuple[jax.Array | None, jax.Array | None, jax.Array, jax.Array | None]:
    def shard(
        axes: Axes, saved: Saved, g: jax.Array, given: list[jax.Array | None], key: jax.Array | None
    ) -> tuple[jax.Array | None, ...]:
        rows, batch, dtype, amax = as_rows(g), outer + axes("*"), F32 if axes("*") else w_dtype, None
        formats = fp8.saved_formats(recipe) if recipe.on_fp8_cores else (recipe.activation, recipe.weight)
        x, w = _rounded(saved.x, formats[0]), _rounded(saved.w, formats[1])
        if recipe.on_fp8_cores:
            dx, dw, amax = fp8.backward(target, recipe, batch, transposed, dtype, rows, x, w, given[2])
        else:
            dx, dw = emulated.backward(target, recipe, batch, dtype, rows, x or (saved.x and saved.x[0]), w, key)
            dw = dw.T if transposed and dw is not None else dw
        return (
            None if dx is None else dx.reshape(*g.shape[:-1], dx.shape[1]),
            None if dw is None else axes.sum(dw, "*").astype(w_dtype),
            axes.sum(rows.sum(0, F32), "*"),
            None if amax is None else jnp.append(saved.amaxes, shared_maximum(amax, batch)),
        )

    kept = saved, _labels(recipe, saved.x is not None)
    return over_shards(shard, ("*_", "", "", ""), saved=kept, g=(g, "*_"), scales=(given, ""), key=(key, ""))


def _parts(operand: Operand | None) -> PyTree:
    if isinstance(operand, QArray):
        return operand.codes, operand.scales, operand.global_scale
    return None if operand is None else (operand, None, None)


def _rounded(parts: PyTree, format: Format | None) -> QArray | None:
    return QArray(parts[0], parts[1], parts[2], format) if parts and format else None


def _labels(recipe: Recipe, has_x: bool) -> Saved:
    transposed = "_#", "_#" if recipe.weight.block[1] else "", ""
    return Saved("" if not has_x else transposed if recipe.on_fp8_cores else ("#_", "#_", ""), "", "")


def _rows_in_a_block(recipe: Recipe) -> int:
    """The product that gives w's gradient has blocks along the rows."""
    along = recipe.gradient and recipe.gradient.block[1], recipe.on_fp8_cores and recipe.weight.block[1]
    return math.lcm(
        *(
            each or 1
            for each in (recipe.activation and recipe.activation.block[0], *along, recipe.hadamard and emulated.ROTATED)
        )
    )


def _names(axis_name: Hashable | None) -> Names:
    return tuple(jax.tree.leaves(axis_name))
