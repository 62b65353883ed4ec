"""Attention, with its products in FP8 or rounded to a block format."""

from jaxq.ops.attention.api import attention

__all__ = ["attention"]
