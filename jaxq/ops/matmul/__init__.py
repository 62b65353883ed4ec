"""Products with quantized operands: single, batched and grouped."""

from jaxq.ops.matmul.api import batched_linear, grouped_linear, linear, swiglu_linear

__all__ = ["batched_linear", "grouped_linear", "linear", "swiglu_linear"]
