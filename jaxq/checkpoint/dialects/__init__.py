"""One module for each dialect.

`entries(tensors, settings)` finds the quantized weights among stored tensors. `settings` is the config's
`quantization_config`, or empty if there is none. It raises `NotImplementedError` for settings that it cannot read,
even if it is given no tensor. A dialect that can be written is also a `Writer`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from jaxq.checkpoint.dialects import (
    block_fp8,
    comfyui,
    compressed_tensors,
    fbgemm,
    gpt_oss,
    gptq,
    mistral,
    modelopt,
    mxfp8,
    quark,
    torchao,
)
from jaxq.checkpoint.entries import Entry, Scheme
from jaxq.checkpoint.location import Json
from jaxq.checkpoint.shards import Stored
from jaxq.formats.format import Format
from jaxq.formats.qarray import QArray

Reader = Callable[[Mapping[str, Stored], Json], Iterator[Entry]]


class Writer(Protocol):
    def objection(self, format: Format, shape: tuple[int, ...]) -> str | None:
        """Why it cannot hold such a weight."""

    def stored(self, q: QArray, input_scale: np.ndarray | None) -> dict[str, np.ndarray]:
        """A weight's tensors, by the last parts of their names."""

    def describe(self, schemes: Mapping[str, Scheme], unquantized: Sequence[str]) -> Json:
        """The `quantization_config`, given each module's scheme."""


# By `quant_method`. Each reader sees only what those before it have left.
READERS: dict[str, tuple[Reader, ...]] = {
    "modelopt": (comfyui.entries, modelopt.entries, mxfp8.entries),
    "compressed-tensors": (compressed_tensors.entries,),
    "fp8": (block_fp8.entries,),
    "mxfp4": (gpt_oss.entries,),
    "mxfp8": (mxfp8.entries,),
    "fbgemm_fp8": (fbgemm.entries,),
    "gptq": (gptq.entries,),
    "quark": (quark.entries,),
    "torchao": (torchao.entries,),
    "mistral": (mistral.entries,),
}
WRITERS: dict[str, Writer] = {"compressed-tensors": compressed_tensors, "fp8": block_fp8}

# Those whose files describe themselves come first, since others use the same names.
_WITHOUT_CONFIG = (comfyui, torchao, mistral, modelopt, compressed_tensors, block_fp8, gpt_oss)


def readers_for(settings: Json) -> Iterator[tuple[Reader, Json]]:
    """The readers to run, in order, each with its settings."""
    if not settings:
        yield from ((dialect.entries, {}) for dialect in _WITHOUT_CONFIG)
        return
    if algorithm := settings.get("moe_quant_algo"):  # The routed experts are in another dialect than the rest.
        if algorithm.upper() != "NVFP4":
            raise NotImplementedError(f"moe_quant_algo {algorithm!r}; it reads NVFP4")
        is_compressed = settings.get("moe_quant_format") == "nvfp4-pack-quantized"
        yield (compressed_tensors if is_compressed else modelopt).entries, {}
    yield from ((reader, settings) for reader in READERS[settings["quant_method"]])
