"""MiniMax-M3 and others: E4M3 `weight`, with E8M0 bytes for runs of 32 in `weight_scale_inv`."""

from collections.abc import Iterator, Mapping

from jaxq.checkpoint import stacks
from jaxq.checkpoint.entries import Entry
from jaxq.checkpoint.location import Json
from jaxq.checkpoint.matching import weights_beside
from jaxq.checkpoint.shards import Stored
from jaxq.formats.format import FORMATS


def entries(tensors: Mapping[str, Stored], settings: Json) -> Iterator[Entry]:
    formats = [FORMATS["mxfp8"]]
    yield from weights_beside(tensors, ["weight_scale_inv", "weight_scale"], formats)
    yield from stacks.entries(tensors, formats, scale="_scale_inv", input_scale="_activation_scale")
