"""FP8 and FP4 for JAX."""

from jaxq import tile
from jaxq.checkpoint.conversion import quantize_weights
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.reader import Checkpoint, load
from jaxq.checkpoint.shards import Shards
from jaxq.checkpoint.writer import save
from jaxq.formats.format import Format, format_names, get_format
from jaxq.formats.layout import swizzle_scales, unswizzle_scales
from jaxq.formats.qarray import QArray
from jaxq.ops.act_qdq import act_qdq
from jaxq.ops.amax import amax
from jaxq.ops.batched_linear import batched_linear
from jaxq.ops.dequantize import dequantize
from jaxq.ops.explain import Explanation, explain
from jaxq.ops.fake_quantize import fake_quantize
from jaxq.ops.linear import linear
from jaxq.ops.lossless_twin import lossless_twin
from jaxq.ops.quantize import quantize
from jaxq.ops.rmsquant import rmsquant
from jaxq.ops.swiglu_qdq import swiglu_qdq

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Explanation",
    "Format",
    "QArray",
    "Shards",
    "act_qdq",
    "amax",
    "batched_linear",
    "dequantize",
    "explain",
    "fake_quantize",
    "format_names",
    "get_format",
    "linear",
    "load",
    "lossless_twin",
    "quantize",
    "quantize_weights",
    "rmsquant",
    "save",
    "swiglu_qdq",
    "swizzle_scales",
    "tile",
    "unswizzle_scales",
]
