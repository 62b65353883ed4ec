"""Flax NNX layers, and the conversion of whole models."""

try:
    import flax.nnx  # noqa: F401
except ImportError as error:
    raise ImportError('jaxq.nnx needs Flax; pip install "jaxq[flax]"') from error

from jaxq.nnx.conversion import advance, export, quantize_model, train_model
from jaxq.nnx.layers import Einsum, Linear, LinearGeneral, Packed, PackedGeneral, PackedLinear, RotatedLinear
from jaxq.nnx.loading import load
from jaxq.runtime import pickles

__all__ = [
    "Einsum",
    "Linear",
    "LinearGeneral",
    "Packed",
    "PackedGeneral",
    "PackedLinear",
    "RotatedLinear",
    "advance",
    "export",
    "load",
    "quantize_model",
    "train_model",
]

pickles.publish("jaxq.nnx")
