"""Casts that several layers share, and that are fused with what produces their input."""

from jaxq.training.fused.api import rms_norm, share, swiglu

__all__ = ["rms_norm", "share", "swiglu"]
