"""The native operators and loaders of dsv41-offload's DeepSeek V4.1 draft model."""

from torch_bridge.compat.dspark.activations import act_qdq, swiglu_qdq
from torch_bridge.compat.dspark.dense import NativeDense, load_dense
from torch_bridge.compat.dspark.experts import ExpertBank, load_expert_banks, moe_combine_official
from torch_bridge.compat.dspark.markov import MarkovRowsFP32, markov_logits_fp32
from torch_bridge.compat.dspark.official import LoadStats, OfficialShards

__all__ = [
    "ExpertBank",
    "LoadStats",
    "MarkovRowsFP32",
    "NativeDense",
    "OfficialShards",
    "act_qdq",
    "load_dense",
    "load_expert_banks",
    "markov_logits_fp32",
    "moe_combine_official",
    "swiglu_qdq",
]
