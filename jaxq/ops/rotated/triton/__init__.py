"""Rotated rows in Pallas Triton."""

from jaxq.ops.rotated import reference
from jaxq.ops.rotated.triton import matmul, rmsquant
from jaxq.runtime.kernel import Kernel

KERNELS = {
    reference.rmsquant: Kernel(rmsquant.rmsquant, rmsquant.cannot_run),
    reference.codebook_linear: Kernel(matmul.codebook_linear),
}
