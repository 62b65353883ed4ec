"""What the dialects share, to match a weight's codes with their scales and a format."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxq.checkpoint import views
from jaxq.checkpoint.entries import BYTES, Entry, Factor, Packed
from jaxq.checkpoint.shards import Stored
from jaxq.formats.dtypes import E8M0, F32, WIDE_DTYPES
from jaxq.formats.format import Format


def packed(
    name: str, codes: Stored, scales: Stored, formats: Sequence[Format], global_scale: Factor | None = None
) -> Packed:
    """The weight, in the first of a dialect's formats that its tensors fit."""
    if len(codes.shape) < 2:
        raise codes.error(f"has shape {codes.shape}, but a quantized weight has rows and columns")
    typed = [
        each for each in formats if _has_types(codes, scales, each) and each.two_level == (global_scale is not None)
    ]
    if not typed:
        extra = "with" if global_scale else "without"
        names = ", ".join(each.name for each in formats)
        raise codes.error(
            f"is {codes.dtype}, with {scales.dtype} scales in {scales.name!r} "
            f"and {extra} a global scale, which fits none of: {names}"
        )
    shapes = {each: each.scales_shape(each.values_shape(codes.shape)) for each in typed}
    for format, shape in shapes.items():
        if scales.shape in _spellings(shape, format):
            return Packed(name, codes, views.reshaped(scales, shape), format, global_scale)
    needs = " or ".join(f"{shape} for {format.name}" for format, shape in shapes.items())
    raise scales.error(f"has shape {scales.shape}, but {codes.name!r}, of shape {codes.shape}, needs {needs}")


def weights_beside(
    tensors: Mapping[str, Stored], scale_names: Sequence[str], formats: Sequence[Format]
) -> Iterator[Packed]:
    """Each `weight` of codes that has a scale under one of these names."""
    for name, codes in tensors.items():
        # Some models have plain parameters called `scale`, beside weights that are not codes.
        if name.rpartition(".")[2] == "weight" and codes.dtype.itemsize == 1:
            stem = name.removesuffix("weight")
            if scales := next((tensors[stem + each] for each in scale_names if stem + each in tensors), None):
                yield packed(name, codes, scales, formats)


def cache_scale(name: str, stored: Stored) -> Entry:
    """Under the name, and in the shape, that compressed-tensors gives it."""
    return Entry(name, views.reshaped(stored, stored.shape or (1,)))


def partner(tensors: Mapping[str, Stored], of: Stored, name: str) -> Stored:
    if name not in tensors:
        raise of.error(f"cannot be decoded without {name!r}, which is missing")
    return tensors[name]


def _has_types(codes: Stored, scales: Stored, format: Format) -> bool:
    codes_fit = codes.dtype in BYTES if format.codes_per_byte == 2 else codes.dtype == format.element
    return codes_fit and scales.dtype in {F32: WIDE_DTYPES, E8M0: (E8M0, np.uint8)}.get(
        format.scale_dtype, (format.scale_dtype,)
    )


def _spellings(shape: tuple[int, ...], format: Format) -> list[tuple[int, ...]]:
    """The shapes in which files hold scales."""
    if format.per_tensor:
        return [shape, (), (1,)]
    return [shape, shape[:-1] if format.block[1] is None else (*shape[:-1], 1, shape[-1], 1)]
