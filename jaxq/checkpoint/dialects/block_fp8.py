"""DeepSeek, Qwen3 and transformers: FP8 beside `weight_scale_inv` or `scale`, in stacks too, and V4's FP4 experts."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxq.checkpoint import stacks
from jaxq.checkpoint.entries import Entry, Scheme
from jaxq.checkpoint.location import Json
from jaxq.checkpoint.matching import weights_beside
from jaxq.checkpoint.shards import Stored
from jaxq.formats.dtypes import E4M3, E8M0, F32
from jaxq.formats.format import FORMATS, Format, format_with
from jaxq.formats.qarray import QArray

# `weight_scale_inv` multiplies, despite its name. `weight_scale` is that of vLLM's per-tensor files, and some of
# Mistral's files for transformers keep its own `qscale_weight`.
_SCALE_NAMES = ("weight_scale_inv", "scale", "weight_scale", "qscale_weight")


def entries(tensors: Mapping[str, Stored], settings: Json) -> Iterator[Entry]:
    # Edge blocks may be partial, so the block is never worked out from a shape. Only one of these can fit it.
    size = settings.get("weight_block_size")
    blocks = [tuple(size)] if size else [(128, 128), (32, 32)]
    formats = [format_with(E4M3, block, scale_dtype) for block in blocks for scale_dtype in (F32, E8M0)]
    formats += [FORMATS[name] for name in (["mxfp4"] if size else ["mxfp4", "fp8", "mxfp8"])]
    yield from weights_beside(tensors, _SCALE_NAMES, formats)
    yield from stacks.entries(tensors, formats, scale="_scale_inv", input_scale="_activation_scale")


def objection(format: Format, shape: tuple[int, ...]) -> str | None:
    is_block_fp8 = format.element == E4M3 and format.block[0] not in (1, None) and not format.two_level
    return None if is_block_fp8 else "holds only E4M3 in square blocks, such as fp8_128x128"


def stored(q: QArray, input_scale: np.ndarray | None) -> dict[str, np.ndarray]:
    tensors = {"weight": np.asarray(q.codes), "weight_scale_inv": np.asarray(q.scales).astype(F32)}
    return tensors if input_scale is None else tensors | {"input_scale": input_scale}


def describe(schemes: Mapping[str, Scheme], unquantized: Sequence[str]) -> Json:
    first, (format, is_static, _) = next(iter(schemes.items()))
    for module, (other, other_is_static, _) in schemes.items():
        if (other.block, other_is_static) != (format.block, is_static):
            raise ValueError(
                f"{first} and {module} differ in their blocks or input scales, "
                "and the fp8 dialect has one scheme for all"
            )
    settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "static" if is_static else "dynamic",
        "weight_block_size": list(format.block),
        "modules_to_not_convert": list(unquantized),
    }
    return (
        settings | {"scale_fmt": "ue8m0"}
        if all(each.format.scale_dtype == E8M0 for each in schemes.values())
        else settings
    )
