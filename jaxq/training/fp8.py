"""A layer's passes on the FP8 tensor cores."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats import scales
from jaxq.formats.format import Format
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import QArray
from jaxq.formats.sharding import Names
from jaxq.ops.matmul import reference as matmul
from jaxq.ops.quantize import reference as quantizers
from jaxq.runtime.dispatch import Target
from jaxq.runtime.partitioning import shared_maximum
from jaxq.training.recipes import Recipe

Formats = tuple[Format | None, Format | None]  # Of a matrix and of its transpose, or None for one that is not needed.


def saved_formats(recipe: Recipe) -> tuple[Format, Format]:
    """Of the transposes of x and w. Each is a product's second operand, and so has the weight's blocks."""
    assert recipe.activation
    return dataclasses.replace(recipe.activation, block=recipe.weight.block), recipe.weight


def forward(
    target: Target,
    recipe: Recipe,
    batch: Names,
    wants: tuple[bool, bool],
    transposed: bool,
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    given: Sequence[jax.Array | None],
) -> tuple[jax.Array, QArray | None, QArray | None, list[jax.Array | None]]:
    """The result, what the gradients of w and of x need, and the amaxes if scales are `given`."""
    x_format, w_format = saved_formats(recipe)
    qx, saved_x, x_amax = cast(target, recipe, batch, x, (recipe.activation, x_format if wants[1] else None), given[0])
    qw, saved_w, w_amax = cast_weight(
        target, recipe, transposed, w, (recipe.weight, w_format if wants[0] else None), given[1]
    )
    assert qx
    assert qw
    y = target.run(matmul.linear, qx, qw, bias, None, out_dtype=x.dtype, fast_accum=recipe.fast_accum)
    return y, saved_x, saved_w, [x_amax, w_amax]


def backward(
    target: Target,
    recipe: Recipe,
    batch: Names,
    transposed: bool,
    w_dtype: np.dtype,
    g: jax.Array,
    x: QArray | None,
    w: QArray | None,
    given: jax.Array | None,
) -> tuple[jax.Array | None, jax.Array | None, jax.Array | None]:
    """The gradients of x and w, and g's amax if its scale is `given`."""
    formats = recipe.gradient if w else None, recipe.gradient if x else None
    by_row, by_column, amax = cast(target, recipe, batch, g, formats, given)

    def product(left: QArray, right: QArray, dtype: np.dtype) -> jax.Array:
        return target.run(matmul.linear, left, right, None, None, out_dtype=dtype, fast_accum=False)

    dx = product(by_row, w, g.dtype) if by_row and w else None
    if not (by_column and x):
        return dx, None, amax
    if transposed and x.format.block[0] in (1, None):  # The kernels take taller blocks only in their second operand.
        return dx, product(x, by_column, w_dtype), amax
    dw = product(by_column, x, w_dtype)
    return dx, dw.T if transposed else dw, amax


def cast_weight(
    target: Target, recipe: Recipe, transposed: bool, w: jax.Array, formats: Formats, given: jax.Array | None
) -> tuple[QArray | None, QArray | None, jax.Array | None]:
    """As [N, K] and as [K, N], whichever of them w is."""
    first, second, amax = cast(target, recipe, (), w, (formats[1], formats[0]) if transposed else formats, given)
    return (second, first, amax) if transposed else (first, second, amax)


def cast(
    target: Target, recipe: Recipe, batch: Names, x: jax.Array, formats: Formats, given: jax.Array | None
) -> tuple[QArray | None, QArray | None, jax.Array | None]:
    """x, whose rows are split over `batch`, is read once, and once more if its scales need that."""
    target = target.beside_a_product()
    outers = _outer_scales(target, recipe, batch, x, formats, None if given is None else given.reshape(1, 1))
    *sides, amax = target.run(quantizers.cast, x, outers, formats=formats, measures=given is not None)
    first, second = (
        QArray(side[0], side[1] if outer is None else outer, None, format) if side and format else None
        for side, outer, format in zip(sides, outers, formats, strict=True)
    )
    return first, second, None if amax is None else amax.reshape(())


def _outer_scales(
    target: Target, recipe: Recipe, batch: Names, x: jax.Array, formats: Formats, given: jax.Array | None
) -> tuple[jax.Array | None, jax.Array | None]:
    format = formats[0] or formats[1]
    if format and format.per_tensor and given is None:
        given = shared_maximum(target.run(quantizers.outer_scale, x, format=format), batch)
    elif format and given is not None and recipe.history:  # Until there is a history, x's own amax stands in.
        own = shared_maximum(target.run(quantizers.maxima, x, given)[1].max(keepdims=True, initial=0), batch)
        given = jnp.where(given > 0, given, scales.f32_scale(own, format, PORTABLE))
    elif given is not None:
        given = scales.fixed_scale(given)
    maxima: tuple[jax.Array | None, jax.Array | None] = None, None
    if any(each and each.block == (1, None) for each in formats):
        rows, columns = target.run(quantizers.maxima, x, None)
        maxima = rows, shared_maximum(columns, batch)

    def outer(format: Format | None, amaxes: jax.Array | None) -> jax.Array | None:
        if format is None or format.block[1]:
            return None
        return (
            given if format.per_tensor or amaxes is None else scales.f32_scale(amaxes.reshape(-1, 1), format, PORTABLE)
        )

    return outer(formats[0], maxima[0]), outer(formats[1], maxima[1])
