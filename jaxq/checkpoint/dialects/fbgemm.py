"""FBGEMM, as in Llama 3.1 405B: E4M3 `weight`, with a `weight_scale` for each row."""

from collections.abc import Iterator, Mapping

from jaxq.checkpoint.entries import Entry
from jaxq.checkpoint.location import Json
from jaxq.checkpoint.matching import weights_beside
from jaxq.checkpoint.shards import Stored
from jaxq.formats.format import FORMATS


def entries(tensors: Mapping[str, Stored], settings: Json) -> Iterator[Entry]:
    return weights_beside(tensors, ["weight_scale"], [FORMATS["fp8_row"]])
