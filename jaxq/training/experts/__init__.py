"""Trainable experts."""

from jaxq.training.experts.api import grouped_linear, moe

__all__ = ["grouped_linear", "moe"]
