"""FP8 training, and quantization-aware training in MX formats and NVFP4."""

from jaxq.training.experts import grouped_linear, moe
from jaxq.training.fused import rms_norm, share, swiglu
from jaxq.training.gradient import linear
from jaxq.training.passes import backward, forward, quantized_weight, saved_weight
from jaxq.training.recipes import Recipe, get_recipe, recipe_names
from jaxq.training.rounded import SharedInput
from jaxq.training.saved import SAVED_NAMES, Saved
from jaxq.training.state import advance, advanced, new_state, recorded, scales_of

__all__ = [
    "SAVED_NAMES",
    "Recipe",
    "Saved",
    "SharedInput",
    "advance",
    "advanced",
    "backward",
    "forward",
    "get_recipe",
    "grouped_linear",
    "linear",
    "moe",
    "new_state",
    "quantized_weight",
    "recipe_names",
    "recorded",
    "rms_norm",
    "saved_weight",
    "scales_of",
    "share",
    "swiglu",
]
