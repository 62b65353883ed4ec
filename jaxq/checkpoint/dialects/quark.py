"""AMD Quark: FP8 or MXFP4 `weight` beside `weight_scale`, in a scheme that globs may override for each layer."""

import fnmatch
from collections.abc import Iterator, Mapping

from jaxq.checkpoint.entries import Entry
from jaxq.checkpoint.location import Json
from jaxq.checkpoint.matching import cache_scale, packed
from jaxq.checkpoint.shards import Stored
from jaxq.formats.dtypes import E2M1, E4M3, E5M2, E8M0, F32
from jaxq.formats.format import FORMATS, Format, format_with

_ELEMENTS = {"fp8_e4m3": E4M3, "fp8_e5m2": E5M2, "fp4": E2M1}
_CACHE_SCALES = {"k_proj.output_scale": "k_scale", "v_proj.output_scale": "v_scale"}


def entries(tensors: Mapping[str, Stored], settings: Json) -> Iterator[Entry]:
    if (storage := (settings.get("export") or {}).get("weight_format", "real_quantized")) != "real_quantized":
        raise NotImplementedError(f"weight_format {storage!r}; it reads real_quantized")
    by_type = settings.get("layer_type_quant_config") or {}
    schemes = {**(settings.get("layer_quant_config") or {})}
    schemes.setdefault("*", by_type.get("Linear") or settings["global_quant_config"])
    formats = {pattern: _format(scheme.get("weight")) for pattern, scheme in schemes.items()}
    for name, stored in tensors.items():
        module, _, last = name.rpartition(".")
        if last == "weight" and (scales := tensors.get(f"{name}_scale")):
            format = next(each for pattern, each in formats.items() if fnmatch.fnmatchcase(module, pattern))
            if format is None:
                raise scales.error("is a scale, but the config leaves its layer's weight unquantized")
            yield packed(name, stored, scales, [format])
        for suffix, kind in _CACHE_SCALES.items():
            if name.endswith(f".{suffix}"):
                yield cache_scale(name.removesuffix(suffix) + kind, stored)


def _format(weight: Json | list[Json] | None) -> Format | None:
    if weight is None:
        return None
    if isinstance(weight, list):
        raise NotImplementedError("weights that are quantized in two stages; it reads FP8 and MXFP4")
    dtype, scheme, scale_format = weight["dtype"], weight["qscheme"], weight.get("scale_format")
    axis = weight.get("ch_axis")
    blocks = {
        "per_tensor": (None, None),
        "per_channel": (1, None) if axis in (None, 0, -2) else None,
        "per_group": (1, weight.get("group_size")) if axis in (None, 1, -1) else None,
        "per_block": weight.get("block_size"),
    }
    if dtype in _ELEMENTS and (block := blocks.get(scheme)) and scale_format in (None, "float32", "e8m0"):
        format = format_with(_ELEMENTS[dtype], block, E8M0 if scale_format == "e8m0" else F32)
        if format.element != E2M1 or format == FORMATS["mxfp4"]:
            return format
    raise NotImplementedError(
        f"{dtype} weights {scheme} along axis {axis}, with {scale_format or 'float'} scales; it reads FP8 and MXFP4"
    )
