"""Runs plain jax.numpy on a tile that is spread over a CTA's registers, for kernels that are bound by memory.

Pallas can reshape and reduce few of Mosaic's layouts, and a quantizer does little else. So `evaluator` follows where
each value of a tile lies, and leaves Pallas only the work on single values.
"""

from jaxq.gpu.mosaic.simt.cta import Cta
from jaxq.gpu.mosaic.simt.evaluator import apply, primitives_for
from jaxq.gpu.mosaic.simt.launch import launch, on_any_card
from jaxq.gpu.mosaic.simt.layout import REGISTER, Layout
from jaxq.gpu.mosaic.simt.memory import Window, load, load_rows, load_words, prefetch, store
from jaxq.gpu.mosaic.simt.tile import Tile, own_indices

__all__ = [
    "REGISTER",
    "Cta",
    "Layout",
    "Tile",
    "Window",
    "apply",
    "launch",
    "load",
    "load_rows",
    "load_words",
    "on_any_card",
    "own_indices",
    "prefetch",
    "primitives_for",
    "store",
]
