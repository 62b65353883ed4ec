"""A matrix and its transpose in FP8."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxq.formats import scales
from jaxq.formats.format import Format
from jaxq.formats.primitives import PORTABLE
from jaxq.formats.qarray import QArray
from jaxq.ops.quantize import reference as quantizers
from jaxq.ops.quantize.reference import Outers, Parts, Producer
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
    return *_as_qarrays(sides, outers, formats), None if amax is None else amax.reshape(())


def cast_produced(
    layer: Layer,
    producer: Producer,
    operands: Sequence[jax.Array],
    labels: str,
    formats: tuple[Format, Format],
    peaks: Sequence[jax.Array],
    *,
    is_one_pass: bool,
) -> list[tuple[QArray | None, QArray | None]]:
    """Each of the producer's matrices, and its transpose. They are made twice if their scales need that.

    Args:
        layer: The one that multiplies them.
        producer: Makes them.
        operands: Its own.
        labels: Of each matrix.
        formats: Of each matrix and of its transpose.
        peaks: The bits of the amax of each matrix's rows. Only a scale for a whole tensor reads them.
        is_one_pass: Otherwise the transposes have their own, which `jit` drops if nothing reads them.
    """
    target = layer.target.beside_a_product()
    outers: list[Outers] = [(None, None)] * len(peaks)
    if all(each.per_tensor for each in formats):
        outers = [_scales_of_maxima(layer, [each], labels, formats) for each in peaks]
    elif not all(each.block[1] for each in formats):
        maxima = target.run(quantizers.produced_maxima, operands, producer=producer)
        outers = [_scales_of_maxima(layer, each, labels, formats) for each in maxima]

    def run(formats: Formats) -> list[tuple[Parts | None, Parts | None]]:
        return target.run(quantizers.produced_cast, operands, outers, producer=producer, formats=formats)

    firsts = run(formats if is_one_pass else (formats[0], None))
    seconds = firsts if is_one_pass else run((None, formats[1]))
    return [
        _as_qarrays((first[0], second[1]), own, formats)
        for first, second, own in zip(firsts, seconds, outers, strict=True)
    ]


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


def _as_qarrays(sides: Sequence[Parts | None], outers: Outers, formats: Formats) -> tuple[QArray | None, QArray | None]:
    first, second = (
        QArray(side[0], side[1] if outer is None else outer, None, format) if side and format else None
        for side, outer, format in zip(sides, outers, formats, strict=True)
    )
    return first, second


def _outer_scales(layer: Layer, x: jax.Array, labels: str, formats: Formats, given: jax.Array | None) -> Outers:
    target, format, extent = layer.target.beside_a_product(), formats[0] or formats[1], layer.extent(labels)
    if format and format.per_tensor and given is None:
        given = shared_maximum(target.run(quantizers.outer_scale, x, extent, format=format), layer.split(labels))
    elif format and given is not None and layer.recipe.history:  # Until there is a history, x's own amax stands in.
        own = target.run(quantizers.maxima, x, given, extent)[1].max(keepdims=True, initial=0)
        own = shared_maximum(own, layer.split(labels))
        given = jnp.where(given > 0, given, scales.f32_scale(own, format, PORTABLE))
    elif given is not None:
        given = scales.fixed_scale(given)
    first, second = (given if each and each.per_tensor else None for each in formats)
    if any(each and not each.block[1] and own is None for each, own in zip(formats, (first, second), strict=True)):
        return _scales_of_maxima(layer, target.run(quantizers.maxima, x, None, extent), labels, formats)
    return first, second


def _scales_of_maxima(layer: Layer, maxima: Sequence[jax.Array], labels: str, formats: Formats) -> Outers:
    """From a shard's amax, or those of its rows and of its columns."""

    def outer(format: Format | None, amaxes: jax.Array, across: str) -> jax.Array | None:
        if format is None or format.block[1]:
            return None
        amaxes, across = (amaxes.max(initial=0), labels) if format.per_tensor else (amaxes, across)
        return scales.f32_scale(shared_maximum(amaxes, layer.split(across)).reshape(-1, 1), format, PORTABLE)

    return outer(formats[0], maxima[0], labels[1]), outer(formats[1], maxima[-1], labels[0])
