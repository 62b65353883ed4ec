"""Flax NNX layers."""

from jaxq.nnx.layers.packed import Packed, PackedGeneral, PackedLinear
from jaxq.nnx.layers.rotated import RotatedLinear
from jaxq.nnx.layers.trained import Einsum, Linear, LinearGeneral

__all__ = ["Einsum", "Linear", "LinearGeneral", "Packed", "PackedGeneral", "PackedLinear", "RotatedLinear"]
