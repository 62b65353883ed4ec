"""Better codes for the same formats: a search of scales, GPTQ, and a budget of bits."""

from jaxq.calibration.api import FallbackWarning, Fitting, fit
from jaxq.calibration.budget import spend_bits

__all__ = ["FallbackWarning", "Fitting", "fit", "spend_bits"]
