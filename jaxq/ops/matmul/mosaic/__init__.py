"""The products in Mosaic GPU: FP8 by FP8 where scales can wait for the whole sum, and the packed kernel otherwise."""

import jax

from jaxq.formats.qarray import Operand
from jaxq.gpu.mosaic import simt
from jaxq.ops.matmul import reference
from jaxq.ops.matmul.mosaic import adapted, clear, fp8
from jaxq.ops.matmul.mosaic.packed import fused, gradient
from jaxq.ops.matmul.mosaic.packed import linear as packed
from jaxq.runtime.groups import Groups
from jaxq.runtime.kernel import Kernel, Kernels

_FP8 = Kernel(fp8.linear, fp8.cannot_run, fp8.yields_to_triton)
_PACKED = Kernel(packed.linear, packed.cannot_run)
_ADAPTED = Kernel(adapted.linear, adapted.cannot_run, adapted.yields_to_triton)


def _for_operands(x: Operand, w: Operand, _bias: jax.Array | None, groups: Groups | None) -> Kernel:
    return _FP8 if fp8.fits(x, w, groups) else _ADAPTED if packed.cannot_take(x, w, groups) else _PACKED


KERNELS: Kernels = {
    reference.linear: Kernel.chosen_by(_for_operands, takes_extent=True),
    reference.fused_linear: Kernel(fused.linear, fused.cannot_run, takes_extent=True),
    reference.transposed_linear: Kernel(gradient.transposed_linear, gradient.cannot_run, takes_extent=True),
    **simt.on_any_card({reference.clear_rows: Kernel(clear.clear_rows)}),
}
