"""NVIDIA ModelOpt: `weight` beside `weight_scale` and, for NVFP4, `weight_scale_2`. Every scale multiplies.

Llama 4's and gpt-oss's experts are stacks, [E, in, out], with those names as suffixes.
"""

from collections.abc import Iterator, Mapping

from jaxq.checkpoint import stacks
from jaxq.checkpoint.entries import Entry, Factor
from jaxq.checkpoint.location import Json
from jaxq.checkpoint.matching import packed, partner
from jaxq.checkpoint.shards import Stored
from jaxq.formats.dtypes import E4M3
from jaxq.formats.format import FORMATS

# The formats that each `quant_algo` stores its weights in. None quantizes only the KV cache.
_EVERY = ("fp8", "fp8_row", "fp8_128x128", "mxfp8", "nvfp4")
_BY_ALGORITHM: dict[str | None, tuple[str, ...]] = {
    None: _EVERY,
    "MIXED_PRECISION": _EVERY,
    "FP8": ("fp8",),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8_row",),
    "FP8_PB_WO": ("fp8_128x128",),
    "MXFP8": ("mxfp8",),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"), ("nvfp4",)),
}


def entries(tensors: Mapping[str, Stored], settings: Json) -> Iterator[Entry]:
    for each in (settings, *(settings.get("quantized_layers") or {}).values()):
        if (algorithm := each.get("quant_algo")) not in _BY_ALGORITHM:
            raise NotImplementedError(f"quant_algo {algorithm!r}; it reads {', '.join(filter(None, _BY_ALGORITHM))}")
    formats = [FORMATS[name] for name in _BY_ALGORITHM[settings.get("quant_algo")]]
    for name, codes in tensors.items():
        scales = tensors.get(f"{name}_scale") if name.rpartition(".")[2] == "weight" else None
        if scales and scales.dtype == E4M3:
            yield packed(name, codes, scales, formats, Factor(name, partner(tensors, codes, f"{name}_scale_2")))
        elif scales and (settings or len(scales.shape) == 4):  # Else it may as well be a compressed-tensors file.
            yield packed(name, codes, scales, formats)
    yield from stacks.entries(
        tensors,
        formats,
        scale="_weight_scale",
        global_scale="_weight_scale_2",
        input_scale="_input_scale",
        usually_transposed=True,
    )
