"""A temporary FP8 copy of an MXFP4 weight, which many rows of FP8 activations repay on the FP8 tensor cores."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.formats import blocks
from jaxq.formats.dtypes import E2M1, E4M3, E8M0, largest
from jaxq.formats.elements import ELEMENTS
from jaxq.formats.format import FORMATS
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.scales import E8M0_NAN
from jaxq.ops.matmul import reference
from jaxq.ops.matmul.rebasing import rebased
from jaxq.ops.quantize.reference import dequantize, parts
from jaxq.runtime.dispatch import Target

LEAST_ROWS = 1024
_HEADROOM = int(math.log2(largest(E4M3) / ELEMENTS[E2M1].largest))
_CODES_PER_WORD, _WITHOUT_SIGNS = 8, 0x77777777


def is_faster(target: Target, x: Operand, w: Operand) -> bool:
    return (
        (isinstance(x, QArray) and reference.scales_after_sum(x) and x.format.element == E4M3)
        and (isinstance(w, QArray) and (w.format.element, w.format.scale_dtype, w.ndim) == (E2M1, E8M0, 2))
        and math.prod(x.shape[:-1]) >= LEAST_ROWS
        and target.backend_for(reference.linear, x, w, None, None, out_dtype=x.dtype, fast_accum=False) == "mosaic"
    )


def for_many_rows(target: Target, x: Operand, w: Operand) -> Operand:
    """The copy, where it is faster; else w. It is exact for block scales within 2**14 of their row's largest."""
    if not (isinstance(w, QArray) and is_faster(target, x, w)):
        return w
    block_scales, row_scales = rebased(_scales_that_matter(w), _HEADROOM, w.format.block[0] or 1, w.shape[0])
    others = target.beside_a_product("dequantize")
    codes = others.run(dequantize, w.codes, block_scales, None, format=w.format, dtype=E4M3)
    return QArray(codes, row_scales[:, None], None, FORMATS["fp8_row"])


def _scales_that_matter(w: QArray) -> jax.Array:
    """Some writers give a block of zeros the scale 1, beside which small weights would vanish."""
    (codes, block_scales, _), (height, width) = parts(w), w.format.block
    assert width
    words = lax.bitcast_convert_type(codes.reshape(len(codes), -1, _CODES_PER_WORD // 2), jnp.int32)
    has_values = blocks.split(words & _WITHOUT_SIGNS, (height, width // _CODES_PER_WORD)).any(blocks.WITHIN_BLOCK)
    return jnp.where(has_values | (block_scales == E8M0_NAN), block_scales, jnp.uint8(0))
