"""Pallas kernels lowered through Triton."""

from jaxq.kernels.device import Device
from jaxq.kernels.kernel import Kernel
from jaxq.kernels.triton import amax, cast, codebook_matmul, markov, matmul, moe, quantize, rmsquant, swiglu

KERNELS = {
    "amax": Kernel(amax.amax),
    "outer_scale": Kernel(amax.outer_scale),
    "quantize": Kernel(quantize.quantize, quantize.cannot_run),
    "dequantize": Kernel(quantize.dequantize, quantize.cannot_run),
    "fake_quantize": Kernel(quantize.fake_quantize, quantize.cannot_run),
    "maxima": Kernel(cast.maxima),
    "cast": Kernel(cast.cast, cast.cannot_run),
    "swiglu_qdq": Kernel(swiglu.swiglu_qdq),
    "rmsquant": Kernel(rmsquant.rmsquant, rmsquant.cannot_run),
    "linear": Kernel(matmul.linear, matmul.cannot_run),
    "codebook_linear": Kernel(codebook_matmul.codebook_linear),
    "sort_slots": Kernel(moe.sort_slots),
    "activate": Kernel(moe.activate),
    "combine": Kernel(moe.combine),
    "markov_logits": Kernel(markov.markov_logits, markov.cannot_run),
}


def cannot_run_on(device: Device) -> str | None:
    if not device.interprets and (device.capability is None or device.capability < (8, 9)):
        return f"needs an NVIDIA GPU with FP8 (compute capability 8.9 or later), not {device.name}"
    return None
