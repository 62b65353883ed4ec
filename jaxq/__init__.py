"""FP8 and FP4 for JAX."""

import importlib
from types import ModuleType

from jaxq import calibration, models, plan, tile, training
from jaxq.checkpoint.conversion import plan_weights, quantize_weights
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.experts import load_experts
from jaxq.checkpoint.notes import Notes
from jaxq.checkpoint.reader import Checkpoint, load
from jaxq.checkpoint.shards import Shards
from jaxq.checkpoint.writer import can_save, encode, save
from jaxq.formats.codebook import Codebook, lloyd_max
from jaxq.formats.format import Format, format_names, get_format
from jaxq.formats.joining import concatenate
from jaxq.formats.layout import swizzle_scales, unswizzle_scales
from jaxq.formats.qarray import QArray
from jaxq.formats.rotation import RotatedArray, Rotation
from jaxq.formats.sharding import shard, shardings_of
from jaxq.formats.small_float import SmallFloat
from jaxq.ops.attention import attention
from jaxq.ops.attention.cache import KVCache, cached_attention
from jaxq.ops.deepseek import MarkovCache, act_qdq, markov_cache, markov_logits, moe_combine, swiglu_qdq
from jaxq.ops.experts import Experts, ExpertVariant, get_variant, moe, moe_slots, route
from jaxq.ops.matmul import batched_linear, grouped_linear, linear, swiglu_linear
from jaxq.ops.quantize import amax, dequantize, fake_quantize, lossless_twin, quantize
from jaxq.ops.rotated import dequantize_rotated, quantize_rotated, rmsquant, rotated_linear
from jaxq.plan.architectures import NOT_QUANTIZED
from jaxq.plan.patterns import is_skipped
from jaxq.runtime import pickles
from jaxq.runtime.explain import Explanation, explain
from jaxq.transform import (
    PackedParam,
    autocast,
    dot_general,
    einsum,
    merge_packed,
    plan_params,
    quantize_params,
    split_packed,
)

__version__ = "0.2.0"

__all__ = [
    "NOT_QUANTIZED",
    "Checkpoint",
    "CheckpointError",
    "Codebook",
    "ExpertVariant",
    "Experts",
    "Explanation",
    "Format",
    "KVCache",
    "MarkovCache",
    "Notes",
    "PackedParam",
    "QArray",
    "RotatedArray",
    "Rotation",
    "Shards",
    "SmallFloat",
    "act_qdq",
    "amax",
    "attention",
    "autocast",
    "batched_linear",
    "cached_attention",
    "calibration",
    "can_save",
    "concatenate",
    "dequantize",
    "dequantize_rotated",
    "dot_general",
    "einsum",
    "encode",
    "explain",
    "fake_quantize",
    "format_names",
    "get_format",
    "get_variant",
    "grouped_linear",
    "is_skipped",
    "linear",
    "lloyd_max",
    "load",
    "load_experts",
    "lossless_twin",
    "markov_cache",
    "markov_logits",
    "merge_packed",
    "models",
    "moe",
    "moe_combine",
    "moe_slots",
    "plan",
    "plan_params",
    "plan_weights",
    "quantize",
    "quantize_params",
    "quantize_rotated",
    "quantize_weights",
    "rmsquant",
    "rotated_linear",
    "route",
    "save",
    "shard",
    "shardings_of",
    "split_packed",
    "swiglu_linear",
    "swiglu_qdq",
    "swizzle_scales",
    "tile",
    "training",
    "unswizzle_scales",
]

pickles.publish("jaxq", "jaxq.models", "jaxq.plan", "jaxq.training")


def __getattr__(name: str) -> ModuleType:
    if name == "nnx":  # Flax is optional, and slow to import.
        return importlib.import_module("jaxq.nnx")
    raise AttributeError(f"module 'jaxq' has no attribute {name!r}")
