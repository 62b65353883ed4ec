"""jaxq for PyTorch: its ops on tensors, layers that use them, and the conversion of whole models.

The ops take CPU and CUDA tensors, and work under autograd, `torch.compile` and CUDA graphs. Each has the arguments of
its namesake in `jaxq`, but for `axis_name`, with a `QTensor` in place of a `QArray`. A bad call raises RuntimeError.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

if find_spec("torch") is None:
    raise ModuleNotFoundError("torch_bridge needs torch; install jaxq with its `torch` extra", name="torch")

import torch

from jaxq import Format
from jaxq.runtime import pickles
from torch_bridge import compat
from torch_bridge.calibration.batches import sample_batches
from torch_bridge.calibration.damage import measure_damage
from torch_bridge.conversion import export, plan_model, quantize_model, rotate_model, train_model
from torch_bridge.huggingface import registration
from torch_bridge.huggingface.loading import load_model
from torch_bridge.nn.experts import Experts
from torch_bridge.nn.linear import PackedWeight, QuantizedLinear
from torch_bridge.nn.packed_experts import PackedExperts
from torch_bridge.nn.rotated import RotatedLinear
from torch_bridge.nn.scaling import advance
from torch_bridge.nn.survey import linear_weight
from torch_bridge.nn.training import TrainingLinear
from torch_bridge.nn.training_experts import TrainingExperts
from torch_bridge.ops import (
    KVCache,
    act_qdq,
    amax,
    attention,
    batched_linear,
    cached_attention,
    dequantize,
    dequantize_rotated,
    fake_quantize,
    from_parts,
    grouped_linear,
    linear,
    lossless_twin,
    markov_cache,
    markov_logits,
    moe,
    moe_combine,
    moe_slots,
    quantize,
    quantize_rotated,
    rmsquant,
    rotated_linear,
    rotation,
    route,
    swiglu_linear,
    swiglu_qdq,
)
from torch_bridge.runtime.executable import SlowPathWarning
from torch_bridge.runtime.qtensor import QTensor
from torch_bridge.runtime.transfer import to_jax, to_torch
from torch_bridge.runtime.warmup import warm_up
from torch_bridge.runtime.wrapper import wrap

if TYPE_CHECKING:  # For type checkers and the manual, which cannot follow `__getattr__`.
    from torch_bridge.huggingface.cache import PackedCache as PackedCache
    from torch_bridge.huggingface.callback import DelayedScalingCallback as DelayedScalingCallback
    from torch_bridge.huggingface.config import JaxqConfig as JaxqConfig

__all__ = [
    "Experts",
    "KVCache",
    "PackedExperts",
    "PackedWeight",
    "QTensor",
    "QuantizedLinear",
    "RotatedLinear",
    "SlowPathWarning",
    "TrainingExperts",
    "TrainingLinear",
    "act_qdq",
    "advance",
    "amax",
    "attention",
    "batched_linear",
    "cached_attention",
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
    "measure_damage",
    "moe",
    "moe_combine",
    "moe_slots",
    "plan_model",
    "quantize",
    "quantize_model",
    "quantize_rotated",
    "rmsquant",
    "rotate_model",
    "rotated_linear",
    "rotation",
    "route",
    "sample_batches",
    "swiglu_linear",
    "swiglu_qdq",
    "to_jax",
    "to_torch",
    "train_model",
    "warm_up",
    "wrap",
]

pickles.publish("torch_bridge", "torch_bridge.compat.dspark")
# `torch.load(weights_only=True)` goes by name, so allowing one of these classes would not allow its older pickles.
torch.serialization.add_safe_globals(
    [
        (cls, name)
        for cls in pickles.defined_in
        if issubclass(cls, (tuple, torch.nn.Module, QTensor, Format))
        for name in pickles.former_names(cls)
    ]
)
registration.register_with_transformers()


def __getattr__(name: str) -> type:
    if name == "JaxqConfig":  # transformers is optional, and slow to import.
        from torch_bridge.huggingface.config import JaxqConfig

        return JaxqConfig
    if name == "DelayedScalingCallback":
        from torch_bridge.huggingface.callback import DelayedScalingCallback

        return DelayedScalingCallback
    if name == "PackedCache":
        from torch_bridge.huggingface.cache import PackedCache

        return PackedCache
    raise AttributeError(f"module 'torch_bridge' has no attribute {name!r}")
