"""Rounds weights with less error, in the same formats: by a search of scales, by GPTQ, or within a budget of bits."""

from jaxq.calibration.api import FallbackWarning, Fitting, fit
from jaxq.calibration.budget import spend_bits

__all__ = ["FallbackWarning", "Fitting", "fit", "spend_bits"]
