"""Experts' training products in Mosaic GPU."""

from jaxq.gpu.mosaic import simt
from jaxq.ops.matmul.ragged import reference
from jaxq.ops.matmul.ragged.mosaic import prepare, products
from jaxq.runtime.kernel import Kernel, Kernels

KERNELS: Kernels = {
    reference.by_expert: Kernel(products.by_expert, products.cannot_run),
    reference.weight_gradient: Kernel(products.weight_gradient, products.cannot_run),
    **simt.on_any_card({reference.prepare: Kernel(prepare.prepare)}),
}
