"""Block-scaled products through JAX's own op, which reaches Blackwell's tensor cores."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.dtypes import E2M1, E4M3, E5M2, E8M0, F32
from jaxq.formats.minifloat import widen
from jaxq.formats.qarray import Operand, QArray
from jaxq.ops.matmul import reference
from jaxq.runtime.groups import Groups
from jaxq.runtime.kernel import Kernel
from jaxq.runtime.shapes import as_rows

_MX, _NVFP4 = ((1, 32), E8M0), ((1, 16), E4M3)


def linear(
    x: QArray, w: QArray, bias: jax.Array | None, _groups: None, *, out_dtype: np.dtype, **_options: object
) -> jax.Array:
    (x_codes, x_scales), (w_codes, w_scales) = _matrices(x), _matrices(w)
    along_k, scales = (((1,), (1,)), ((), ())), {"lhs_scale": x_scales, "rhs_scale": w_scales}
    sums = lax.scaled_dot(x_codes, w_codes, **scales, dimension_numbers=along_k, preferred_element_type=F32)
    scale = jnp.float32(1) if x.global_scale is None or w.global_scale is None else x.global_scale * w.global_scale
    y = reference.epilogue_in_xla(sums, scale, None if bias is None else widen(bias)[None], out_dtype)
    return y.reshape(reference.result_shape(x, w, None))


def cannot_run(
    x: Operand, w: Operand, _bias: jax.Array | None, groups: Groups | None, **_options: object
) -> str | None:
    if groups is not None or w.ndim != 2:
        return "needs a single weight"
    if not (isinstance(x, QArray) and isinstance(w, QArray) and {_scaling(x), _scaling(w)} in ({_MX}, {_NVFP4})):
        return "needs both operands in MX formats, or both in NVFP4"
    if any(each.format.element not in (E4M3, E5M2, E2M1) for each in (x, w)):
        return "needs FP8 or FP4 elements"
    if any(each.global_scale is not None and each.global_scale.shape for each in (x, w)):
        return "needs one global scale for each operand"
    block = w.format.block[1] or 1
    return f"needs K to be a multiple of {block}" if w.shape[1] % block else None


def _scaling(q: QArray) -> tuple[tuple[int | None, int | None], np.dtype]:
    return q.format.block, q.format.scale_dtype


def _matrices(q: QArray) -> tuple[jax.Array, jax.Array]:
    """The codes in their own type, and the scales."""
    codes = lax.bitcast_convert_type(q.codes, q.format.element.name)
    return codes.reshape(-1, q.shape[-1]), as_rows(q.scales)


KERNELS = {reference.linear: Kernel(linear, cannot_run)}
