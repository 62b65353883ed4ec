"""Each op's definition in jax.numpy, which is also the "xla" back end.

Kernels take the same arguments as the function of their name here.
"""

from jaxq.reference.cast import cast, maxima
from jaxq.reference.linear import linear
from jaxq.reference.markov import markov_logits
from jaxq.reference.moe import activate, combine, sort_slots
from jaxq.reference.quantize import amax, dequantize, fake_quantize, outer_scale, quantize
from jaxq.reference.rmsquant import rmsquant
from jaxq.reference.rotated import codebook_linear
from jaxq.reference.swiglu import swiglu_qdq

__all__ = [
    "activate",
    "amax",
    "cast",
    "codebook_linear",
    "combine",
    "dequantize",
    "fake_quantize",
    "linear",
    "markov_logits",
    "maxima",
    "outer_scale",
    "quantize",
    "rmsquant",
    "sort_slots",
    "swiglu_qdq",
]
