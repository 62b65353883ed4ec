"""ComfyUI, and FLUX.2: ModelOpt's names, with a description of each layer in the header or in `comfy_quant`.

The even column is the high nibble, and block scales are in the 128x4 layout. Older files have only FP8, beside
`scale_weight`.
"""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping

import numpy as np

from jaxq.checkpoint import views
from jaxq.checkpoint.entries import Entry, Factor, Packed
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.location import Json
from jaxq.checkpoint.matching import packed, partner
from jaxq.checkpoint.shards import Stored
from jaxq.formats.format import FORMATS, Format
from jaxq.formats.layout import unswizzle_scales

_METADATA = "_quantization_metadata"
_FORMATS = {"float8_e4m3fn": "fp8", "float8_e5m2": "fp8_e5m2", "mxfp8": "mxfp8", "nvfp4": "nvfp4"}
_HARMLESS_KEYS = ("format", "full_precision_matrix_mult", "orig_dtype")


def entries(tensors: Mapping[str, Stored], settings: Json) -> Iterator[Entry]:
    files = {each.path: each for each in tensors.values() if _METADATA in each.metadata}
    layers = {module: layer for each in files.values() for module, layer in _listed_layers(each).items()}
    flags = tuple(each for name, each in tensors.items() if name.rpartition(".")[2] == "scaled_fp8")
    is_described = bool(files) or any(name.endswith(".comfy_quant") for name in tensors)
    for name, codes in tensors.items():
        if name.rpartition(".")[2] != "weight" or codes.dtype.itemsize > 1:
            continue
        stem = name.removesuffix("weight")
        marker = tensors.get(f"{stem}comfy_quant")
        layer = _parse(marker, marker.read().tobytes()) if marker else _layer_of(stem[:-1], layers)
        if layer is not None:
            entry = _described(tensors, codes, layer)
        elif scale := tensors.get(f"{stem}scale_weight"):
            entry = packed(name, codes, scale, [FORMATS["fp8"], FORMATS["fp8_e5m2"]])
        elif is_described and f"{name}_scale" in tensors:
            raise codes.error("is quantized, but the file's description of its layers omits it")
        else:
            continue
        yield dataclasses.replace(entry, markers=(marker, *flags) if marker else flags)
        flags = ()


def _described(tensors: Mapping[str, Stored], codes: Stored, layer: Json) -> Packed:
    if str(layer.get("format")) not in _FORMATS:
        raise codes.error(f"is in ComfyUI's format {layer.get('format')!r}; jaxq reads: {', '.join(_FORMATS)}")
    name, format = codes.name, FORMATS[_FORMATS[layer["format"]]]
    scales = partner(tensors, codes, f"{name}_scale")
    factor = Factor(name, partner(tensors, codes, f"{name}_scale_2")) if format.two_level else None
    if not format.per_tensor:
        scales = _untiled(scales, codes, format)
    entry = packed(name, views.nibbles_swapped(codes) if format.two_level else codes, scales, [format], factor)
    implied = {"group_size": format.block[1], "orig_shape": list(entry.shape)}
    for key, value in layer.items():
        if value and key not in _HARMLESS_KEYS and value != implied.get(key):
            raise codes.error(f"is described with {key} = {value!r}, which jaxq cannot read")
    return entry


def _untiled(scales: Stored, codes: Stored, format: Format) -> Stored:
    if len(codes.shape) != 2:
        raise codes.error(f"has shape {codes.shape}, but ComfyUI's {format.name} holds matrices")
    rows, columns = format.scales_shape(format.values_shape(codes.shape))
    padded = rows + -rows % 128, columns + -columns % 4
    if scales.shape not in (padded, (padded[0] * padded[1],)) or scales.dtype not in (format.scale_dtype, np.uint8):
        raise scales.error(
            f"is {scales.dtype} {scales.shape}, but {codes.name!r} needs {format.scale_dtype} {padded}, in tiles"
        )
    scales = dataclasses.replace(scales, dtype=format.scale_dtype)
    return views.rearranged(scales, (rows, columns), functools.partial(_unswizzle, rows, columns))


def _unswizzle(rows: int, columns: int, tiles: np.ndarray) -> np.ndarray:
    return np.asarray(unswizzle_scales(tiles.view(np.uint8).ravel(), rows, columns)).view(tiles.dtype)


def _listed_layers(stored: Stored) -> dict[str, Json]:
    layers = _parse(stored, stored.metadata[_METADATA]).get("layers")
    if not isinstance(layers, dict):
        raise CheckpointError(f"{stored.path} has {_METADATA} without layers")
    return {module: each if isinstance(each, dict) else {"format": each} for module, each in layers.items()}


def _layer_of(module: str, layers: Mapping[str, Json]) -> Json | None:
    """The header may leave out a prefix, such as `model.diffusion_model`."""
    parts = module.split(".")
    names = (".".join(parts[start:]) for start in range(len(parts)))
    return next((layers[name] for name in names if name in layers), None)


def _parse(stored: Stored, text: str | bytes) -> Json:
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise stored.error(f"has a description by ComfyUI that is not a JSON object: {error}") from error
