"""The products in Pallas Triton."""

from jaxq.ops.matmul import reference
from jaxq.ops.matmul.triton import clear, matmul
from jaxq.runtime.kernel import Kernel

KERNELS = {reference.linear: Kernel(matmul.linear, matmul.cannot_run), reference.clear_rows: Kernel(clear.clear_rows)}
