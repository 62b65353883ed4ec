"""A layer's passes on the FP8 tensor cores. Each gives one shard's products, which are yet to be summed."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxq.formats.format import Format
from jaxq.formats.qarray import Operand, QArray
from jaxq.ops.matmul import reference as matmul
from jaxq.training.casts import cast, cast_weight
from jaxq.training.layer import Layer
from jaxq.training.recipes import Recipe


def saved_formats(recipe: Recipe) -> tuple[Format, Format]:
    """Of the transposes of x and w. Each is a product's second operand, and so has the weight's blocks."""
    assert recipe.activation
    return dataclasses.replace(recipe.activation, block=recipe.weight.block), recipe.weight


def forward(
    layer: Layer,
    wants: tuple[bool, bool],
    x: Operand,
    w: jax.Array,
    bias: jax.Array | None,
    given: Sequence[jax.Array | None],
    dtype: np.dtype,
) -> tuple[jax.Array, QArray | None, QArray | None, list[jax.Array | None]]:
    """The result, what the gradients of w and of x need, and the amaxes if scales are `given`."""
    recipe = layer.recipe
    x_format, w_format = saved_formats(recipe)
    formats = recipe.activation, x_format if wants[1] else None
    qx, saved_x, x_amax = (x, None, None) if isinstance(x, QArray) else cast(layer, x, "#k", formats, given[0])
    qw, saved_w, w_amax = cast_weight(layer, w, (recipe.weight, w_format if wants[0] else None), given[1])
    assert qx
    assert qw
    y = _product(layer, qx, layer.gathered(qw, "NK"), bias, "k", dtype, fast_accum=recipe.fast_accum)
    return y, saved_x, saved_w, [x_amax, w_amax]


def backward(
    layer: Layer, w_dtype: np.dtype, g: jax.Array, x: QArray | None, w: QArray | None, given: jax.Array | None
) -> tuple[jax.Array | None, jax.Array | None, jax.Array | None]:
    """The gradients of x and w, and g's amax if its scale is `given`."""
    formats = layer.recipe.gradient if w else None, layer.recipe.gradient if x else None
    by_row, by_column, amax = cast(layer, g, "#n", formats, given)
    return *products(layer, (g.dtype, w_dtype), (by_row, by_column), x, w), amax


def products(
    layer: Layer,
    dtypes: tuple[np.dtype, np.dtype],
    g: tuple[QArray | None, QArray | None],
    x: QArray | None,
    w: QArray | None,
) -> tuple[jax.Array | None, jax.Array | None]:
    """The gradients of x and w, in those types, from g and the transposes of all three."""
    (by_row, by_column), (x_dtype, w_dtype) = g, dtypes

    dx = _product(layer, by_row, layer.gathered(w, "KN"), None, "n", x_dtype) if by_row and w else None
    if not (by_column and x):
        return dx, None
    if layer.transposed and x.format.block[0] in (1, None):  # Kernels take taller blocks only in their second operand.
        return dx, _product(layer, x, by_column, None, "#", w_dtype)
    dw = _product(layer, by_column, x, None, "#", w_dtype)
    return dx, dw.T if layer.transposed else dw


def _product(
    layer: Layer,
    left: QArray,
    right: QArray,
    bias: jax.Array | None,
    summed: str,
    dtype: np.dtype,
    *,
    fast_accum: bool = False,
) -> jax.Array:
    target, dtype = layer.target, layer.partial_dtype(summed, dtype)
    extent = target.extent.summed() if target.extent and summed == "#" else target.extent
    return target.run_within(extent, matmul.linear, left, right, bias, None, out_dtype=dtype, fast_accum=fast_accum)
