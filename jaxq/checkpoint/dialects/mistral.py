"""Mistral's own files: E4M3 `weight` beside `qscale_weight`, with the settings in params.json."""

import re
from collections.abc import Iterator, Mapping

from jaxq.checkpoint.entries import Entry
from jaxq.checkpoint.location import Json
from jaxq.checkpoint.matching import cache_scale, packed
from jaxq.checkpoint.shards import Stored
from jaxq.formats.dtypes import E4M3, F32
from jaxq.formats.format import FORMATS, Format, format_with

_UNBLOCKED = [FORMATS["fp8"], FORMATS["fp8_row"]]
_ATTENTION_SCALE = re.compile(r"(.*\.(?:q|k|v|kv))_fake_quantizer\.qscale_act")


def entries(tensors: Mapping[str, Stored], settings: Json) -> Iterator[Entry]:
    formats = _formats(settings) if settings else [*_UNBLOCKED, FORMATS["fp8_128x128"]]
    for name, stored in tensors.items():
        scales = tensors.get(name.removesuffix("weight") + "qscale_weight")
        if name.rpartition(".")[2] == "weight" and stored.dtype.itemsize == 1 and scales:
            yield packed(name, stored, scales, formats)
        elif match := _ATTENTION_SCALE.fullmatch(name):
            yield cache_scale(f"{match[1]}_scale", stored)


def _formats(settings: Json) -> list[Format]:
    element, scheme = settings.get("qformat_weight"), settings.get("qscheme_weight") or "TENSOR"
    if element != "fp8_e4m3" or scheme not in ("TENSOR", "BLOCK"):
        raise NotImplementedError(f"{element!r} weights by {scheme!r}; it reads fp8_e4m3 by TENSOR or BLOCK")
    if scheme == "TENSOR":
        return _UNBLOCKED
    return [format_with(E4M3, (settings.get("block_size_out", 128), settings.get("block_size_in", 128)), F32)]
