"""gpt-oss: MXFP4 experts, [E, N, K / 32, 16] `blocks` beside `scales`, under the Hub's names or OpenAI's."""

import dataclasses
from collections.abc import Iterator, Mapping

from jaxq.checkpoint.entries import Entry
from jaxq.checkpoint.location import Json
from jaxq.checkpoint.matching import packed, partner
from jaxq.checkpoint.shards import Stored
from jaxq.formats.format import FORMATS


def entries(tensors: Mapping[str, Stored], settings: Json) -> Iterator[Entry]:
    for name, blocks in tensors.items():
        if not name.endswith(("_blocks", "_weight.blocks")) or (blocks.dtype.itemsize > 1 and not settings):
            continue
        if len(blocks.shape) < 3 or blocks.shape[-1] != 16:
            raise blocks.error(f"has shape {blocks.shape}, but must be [..., N, K / 32, 16]")
        parameter, has_hub_name = name[: -len("_blocks")], name.endswith("_blocks")
        codes = dataclasses.replace(blocks, shape=(*blocks.shape[:-2], blocks.shape[-2] * 16))
        scales = partner(tensors, blocks, name.removesuffix("blocks") + "scales")
        entry = packed(parameter.removesuffix("_weight") + ".weight", codes, scales, [FORMATS["mxfp4"]])
        yield dataclasses.replace(entry, dense_name=parameter, dense_is_transposed=has_hub_name)
