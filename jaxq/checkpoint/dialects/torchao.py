"""torchao's `Float8Tensor`: `_weight_qdata` beside `_weight_scale`, with its class and block in the file's header."""

import dataclasses
import json
from collections.abc import Iterator, Mapping

from jaxq.checkpoint.entries import Entry
from jaxq.checkpoint.location import Json
from jaxq.checkpoint.matching import packed, partner
from jaxq.checkpoint.shards import Stored
from jaxq.formats.dtypes import F32, FP8_DTYPES
from jaxq.formats.format import Format, format_with

_SCHEMES = ("Float8WeightOnlyConfig", "Float8DynamicActivationFloat8WeightConfig")
_CONTAINERS = ("FqnToConfig", "ModuleFqnToConfig")


def entries(tensors: Mapping[str, Stored], settings: Json) -> Iterator[Entry]:
    for scheme in _schemes(settings.get("quant_type")):
        if scheme not in _SCHEMES:
            raise NotImplementedError(f"torchao's {scheme}; it reads {' and '.join(_SCHEMES)}")
    described = {each.path: each.metadata for each in tensors.values() if "tensor_names" in each.metadata}
    texts = {name: text for metadata in described.values() for name, text in metadata.items()}
    for stored_name, codes in tensors.items():
        module, dot, last = stored_name.rpartition(".")
        if not (described and last.startswith("_") and last.endswith("_qdata")):
            continue
        name = module + dot + last[1:].removesuffix("_qdata")
        scales = partner(tensors, codes, stored_name.removesuffix("qdata") + "scale")
        entry = packed(name, codes, scales, [_format(codes, texts.get(name, "{}"))])
        if last != "_weight_qdata":
            entry = dataclasses.replace(entry, name=f"{name}.weight", dense_name=name, has_halves=True)
        yield entry


def _schemes(quant_type: object) -> Iterator[str]:
    if isinstance(quant_type, str):
        yield quant_type
    elif isinstance(quant_type, dict) and quant_type.get("_type") not in (None, *_CONTAINERS):
        yield quant_type["_type"]
    elif isinstance(quant_type, dict):
        yield from (scheme for each in quant_type.values() if isinstance(each, dict) for scheme in _schemes(each))


def _format(codes: Stored, description: str) -> Format:
    try:
        tensor = json.loads(description)
        kind, parts = tensor.get("_type"), tensor.get("_tensor_data_names", ["qdata", "scale"])
        is_plain = kind == "Float8Tensor" and sorted(parts) == ["qdata", "scale"] and codes.dtype in FP8_DTYPES
        block = tuple(tensor["_data"]["block_size"]) if is_plain else ()
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise codes.error(f"has a malformed description in the header ({type(error).__name__}: {error})") from error
    if not is_plain:
        raise codes.error(f"is part of torchao's {kind} of {', '.join(parts)}; jaxq reads only plain Float8Tensor")
    if block == codes.shape:
        return format_with(codes.dtype, (None, None), F32)
    if len(block) != len(codes.shape) or len(block) < 2 or set(block[:-2]) - {1}:
        raise codes.error(f"has shape {codes.shape} and blocks of {block}, but a block must lie within one matrix")
    return format_with(codes.dtype, (1, None) if block[-2:] == (1, codes.shape[-1]) else block[-2:], F32)
