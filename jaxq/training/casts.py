"""A matrix and its transpose in FP8."""

import jax
import jax.numpy as jnp

from jaxq.formats import scales
from jaxq.formats.format import Format
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import QArray
from jaxq.ops.quantize import reference as quantizers
from jaxq.runtime.partitioning import shared_maximum
from jaxq.training.layer import Layer

Formats = tuple[Format | None, Format | None]  # Of a matrix and of its transpose, or None for one that is not needed.
Cast = tuple[QArray | None, QArray | None, jax.Array | None]  # Those two, and the shard's amax if a scale was given.


def cast(layer: Layer, x: jax.Array, labels: str, formats: Formats, given: jax.Array | None) -> Cast:
    """x is read once, and once more if its scales need that."""
    outers = _outer_scales(layer, x, labels, formats, None if given is None else given.reshape(1, 1))
    target = layer.target.beside_a_product()
    *sides, amax = target.run(
        quantizers.cast, x, outers, layer.extent(labels), formats=formats, measures=given is not None
    )
    first, second = (
        QArray(side[0], side[1] if outer is None else outer, None, format) if side and format else None
        for side, outer, format in zip(sides, outers, formats, strict=True)
    )
    return first, second, None if amax is None else amax.reshape(())


def cast_weight(layer: Layer, w: jax.Array, formats: Formats, given: jax.Array | None) -> Cast:
    """As [N, K] and as [K, N], whichever of them w is. If it is [N, K] codes already, `given` is their scale."""
    if formats[0] and given is not None and w.dtype == formats[0].codes_dtype:
        scale = given.reshape(1, 1)
        transpose = QArray(w.T, scale, None, formats[1]) if formats[1] else None
        return QArray(w, scale, None, formats[0]), transpose, jnp.zeros_like(given)
    if not layer.transposed:
        return cast(layer, w, "NK", formats, given)
    first, second, amax = cast(layer, w, "KN", (formats[1], formats[0]), given)
    return second, first, amax


def _outer_scales(
    layer: Layer, x: jax.Array, labels: str, formats: Formats, given: jax.Array | None
) -> tuple[jax.Array | None, jax.Array | None]:
    target, format, extent = layer.target.beside_a_product(), formats[0] or formats[1], layer.extent(labels)
    if format and format.per_tensor and given is None:
        given = shared_maximum(target.run(quantizers.outer_scale, x, extent, format=format), layer.split(labels))
    elif format and given is not None and layer.recipe.history:  # Until there is a history, x's own amax stands in.
        own = target.run(quantizers.maxima, x, given, extent)[1].max(keepdims=True, initial=0)
        own = shared_maximum(own, layer.split(labels))
        given = jnp.where(given > 0, given, scales.f32_scale(own, format, PORTABLE))
    elif given is not None:
        given = scales.fixed_scale(given)
    maxima: tuple[jax.Array | None, jax.Array | None] = None, None
    if any(each and each.block == (1, None) for each in formats):
        rows, columns = target.run(quantizers.maxima, x, None, extent)
        maxima = shared_maximum(rows, layer.split(labels[1])), shared_maximum(columns, layer.split(labels[0]))

    def outer(format: Format | None, amaxes: jax.Array | None) -> jax.Array | None:
        if format is None or format.block[1]:
            return None
        return (
            given if format.per_tensor or amaxes is None else scales.f32_scale(amaxes.reshape(-1, 1), format, PORTABLE)
        )

    return outer(formats[0], maxima[0]), outer(formats[1], maxima[1])
