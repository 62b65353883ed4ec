"""Rows that are rotated and then coded in 4 bits."""

from jaxq.ops.rotated.api import dequantize_rotated, quantize_rotated, rmsquant, rotated_linear

__all__ = ["dequantize_rotated", "quantize_rotated", "rmsquant", "rotated_linear"]
