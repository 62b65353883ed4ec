"""A layer's passes on the FP8 tensor cores. Each gives one shard's products, which are yet to be summed."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray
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
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    given: Sequence[jax.Array | None],
) -> tuple[jax.Array, QArray | None, QArray | None, list[jax.Array | None]]:
    """The result, what the gradients of w and of x need, and the amaxes if scales are `given`."""
    recipe = layer.recipe
    x_format, w_format = saved_formats(recipe)
    qx, saved_x, x_amax = cast(layer, x, "#k", (recipe.activation, x_format if wants[1] else None), given[0])
    qw, saved_w, w_amax = cast_weight(layer, w, (recipe.weight, w_format if wants[0] else None), given[1])
    assert qx
    assert qw
    qw, dtype = layer.gathered(qw, "NK"), layer.partial_dtype("k", x.dtype)
    y = layer.target.run(matmul.linear, qx, qw, bias, None, out_dtype=dtype, fast_accum=recipe.fast_accum)
    return y, saved_x, saved_w, [x_amax, w_amax]


def backward(
    layer: Layer, w_dtype: np.dtype, g: jax.Array, x: QArray | None, w: QArray | None, given: jax.Array | None
) -> tuple[jax.Array | None, jax.Array | None, jax.Array | None]:
    """The gradients of x and w, and g's amax if its scale is `given`."""
    formats = layer.recipe.gradient if w else None, layer.recipe.gradient if x else None
    by_row, by_column, amax = cast(layer, g, "#n", formats, given)

    def product(left: QArray, right: QArray, summed: str, dtype: np.dtype) -> jax.Array:
        dtype = layer.partial_dtype(summed, dtype)
        return layer.target.run(matmul.linear, left, right, None, None, out_dtype=dtype, fast_accum=False)

    dx = product(by_row, layer.gathered(w, "KN"), "n", g.dtype) if by_row and w else None
    if not (by_column and x):
        return dx, None, amax
    if layer.transposed and x.format.block[0] in (1, None):  # Kernels take taller blocks only in their second operand.
        return dx, product(x, by_column, "#", w_dtype), amax
    dw = product(by_column, x, "#", w_dtype)
    return dx, dw.T if layer.transposed else dw, amax
