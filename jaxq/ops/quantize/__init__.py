"""Rounding to a format, and back."""

from jaxq.ops.quantize.api import amax, dequantize, fake_quantize, lossless_twin, quantize

__all__ = ["amax", "dequantize", "fake_quantize", "lossless_twin", "quantize"]
