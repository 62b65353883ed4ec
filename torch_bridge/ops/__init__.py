"""jaxq's ops for torch tensors. Each has the arguments of its namesake, and raises RuntimeError for a bad call."""

from torch_bridge.ops.attention import KVCache, attention, cached_attention
from torch_bridge.ops.deepseek import act_qdq, markov_cache, markov_logits, moe_combine, swiglu_qdq
from torch_bridge.ops.experts import moe, moe_slots, route
from torch_bridge.ops.matmul import batched_linear, grouped_linear, linear, swiglu_linear
from torch_bridge.ops.quantizers import amax, dequantize, fake_quantize, from_parts, lossless_twin, quantize
from torch_bridge.ops.rotated import dequantize_rotated, quantize_rotated, rmsquant, rotated_linear, rotation

__all__ = [
    "KVCache",
    "act_qdq",
    "amax",
    "attention",
    "batched_linear",
    "cached_attention",
    "dequantize",
    "dequantize_rotated",
    "fake_quantize",
    "from_parts",
    "grouped_linear",
    "linear",
    "lossless_twin",
    "markov_cache",
    "markov_logits",
    "moe",
    "moe_combine",
    "moe_slots",
    "quantize",
    "quantize_rotated",
    "rmsquant",
    "rotated_linear",
    "rotation",
    "route",
    "swiglu_linear",
    "swiglu_qdq",
]
