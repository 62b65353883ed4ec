"""The quantizers in Pallas Triton."""

from jaxq.ops.quantize import reference
from jaxq.ops.quantize.triton import amax, blocks, cast
from jaxq.runtime.kernel import Kernel

KERNELS = {
    reference.amax: Kernel(amax.amax),
    reference.outer_scale: Kernel(amax.outer_scale),
    reference.quantize: Kernel(blocks.quantize, blocks.cannot_run),
    reference.dequantize: Kernel(blocks.dequantize, blocks.cannot_run),
    reference.fake_quantize: Kernel(blocks.fake_quantize, blocks.cannot_run),
    reference.maxima: Kernel(cast.maxima),
    reference.cast: Kernel(cast.cast, cast.cannot_run),
}
