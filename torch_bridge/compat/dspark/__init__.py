"""The native operators and loaders of dsv41-offload's DeepSeek V4.1 draft model."""

from torch_bridge.compat.dspark.activations import act_qdq, swiglu_qdq
from torch_bridge.compat.dspark.dense import NativeDense, load_dense
from torch_bridge.compat.dspark.official import LoadStats, OfficialShards

__all__ = ["LoadStats", "NativeDense", "OfficialShards", "act_qdq", "load_dense", "swiglu_qdq"]
