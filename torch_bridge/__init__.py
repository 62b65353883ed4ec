"""jaxq for PyTorch."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("torch_bridge needs torch; install jaxq with its `torch` extra", name="torch")

from torch_bridge import compat
from torch_bridge.executable import SlowPathWarning
from torch_bridge.experts import Experts, moe, moe_slots
from torch_bridge.layers import PackedWeight, QuantizedLinear
from torch_bridge.loading import load_model
from torch_bridge.models import advance, export, linear_weight, quantize_model, rotate_model, train_model
from torch_bridge.ops import (
    act_qdq,
    amax,
    batched_linear,
    dequantize,
    fake_quantize,
    from_parts,
    grouped_linear,
    linear,
    lossless_twin,
    markov_cache,
    markov_logits,
    moe_combine,
    quantize,
    rmsquant,
    route,
    swiglu_qdq,
)
from torch_bridge.qtensor import QTensor
from torch_bridge.rotated import RotatedLinear, dequantize_rotated, quantize_rotated, rotated_linear, rotation
from torch_bridge.training import TrainingLinear
from torch_bridge.transfer import to_jax, to_torch
from torch_bridge.wrapper import wrap

__all__ = [
    "Experts",
    "PackedWeight",
    "QTensor",
    "QuantizedLinear",
    "RotatedLinear",
    "SlowPathWarning",
    "TrainingLinear",
    "act_qdq",
    "advance",
    "amax",
    "batched_linear",
    "compat",
    "dequantize",
    "dequantize_rotated",
    "export",
    "fake_quantize",
    "from_parts",
    "grouped_linear",
    "linear",
    "linear_weight",
    "load_model",
    "lossless_twin",
    "markov_cache",
    "markov_logits",
    "moe",
    "moe_combine",
    "moe_slots",
    "quantize",
    "quantize_model",
    "quantize_rotated",
    "rmsquant",
    "rotate_model",
    "rotated_linear",
    "rotation",
    "route",
    "swiglu_qdq",
    "to_jax",
    "to_torch",
    "train_model",
    "wrap",
]
