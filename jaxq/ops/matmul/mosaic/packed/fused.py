"""Which fusions the packed kernel takes."""

import math

import jax
import numpy as np

from jaxq.formats.dtypes import BF16, F16, FP8_DTYPES
from jaxq.formats.format import Format
from jaxq.formats.qarray import Operand, QArray
from jaxq.gpu.mosaic.epilogue.registers import COLUMN_MULTIPLE
from jaxq.ops.matmul.mosaic import fp8
from jaxq.ops.matmul.mosaic.packed import casting
from jaxq.ops.matmul.mosaic.packed import linear as packed
from jaxq.ops.matmul.mosaic.packed.decode import Decoder
from jaxq.ops.matmul.mosaic.packed.mma import MOST_ROWS
from jaxq.ops.matmul.reference import Fusion
from jaxq.runtime.device import Device
from jaxq.runtime.padding import Extent


def cannot_run(
    x: Operand, w: Operand, bias: jax.Array | None, fusion: Fusion, *, out_dtype: np.dtype, device: Device, **_: object
) -> str | None:
    if fp8.fits(x, w, None):
        return "fuses nothing into FP8 by FP8"
    if objection := packed.cannot_run(x, w, bias, None, device=device):
        return objection
    assert isinstance(w, QArray)
    if fusion.act_format and (objection := _cannot_cast(x, fusion.act_format, device)):
        return objection
    if fusion.act_format and not Decoder(w.format, BF16).suits_mma:
        return f"cannot round x for weights in {w.format.name}"
    return _cannot_join(w, fusion.is_gated, out_dtype) if fusion.has_join else None


def linear(
    x: Operand,
    w: QArray,
    bias: jax.Array | None,
    fusion: Fusion,
    *,
    out_dtype: np.dtype,
    fast_accum: bool,
    device: Device,
    extent: Extent | None = None,
) -> jax.Array:
    return packed.linear(
        x, w, bias, None, out_dtype=out_dtype, fast_accum=fast_accum, device=device, fusion=fusion, extent=extent
    )


def _cannot_cast(x: Operand, format: Format, device: Device) -> str | None:
    if device.interprets:
        return "rounds x only in PTX"
    if format.element not in FP8_DTYPES or format.block[1] is not None:
        return f"rounds x only to FP8 that is scaled per tensor or per row, not to {format.name}"
    m = math.prod(x.shape[:-1])
    if m > MOST_ROWS or math.prod(casting.resident_shape(m, x.shape[-1])) > casting.MOST_VALUES:
        return f"rounds up to {MOST_ROWS} rows and {casting.MOST_VALUES} values of x"
    return None


def _cannot_join(w: QArray, is_gated: bool, out_dtype: np.dtype) -> str | None:
    if out_dtype not in (BF16, F16):
        return f"fuses only into a 16-bit result, not {out_dtype}"
    multiple = 2 * math.lcm(COLUMN_MULTIPLE, w.format.block[0] or 1) if is_gated else COLUMN_MULTIPLE
    return f"needs N to be a multiple of {multiple}, not {w.shape[0]}" if w.shape[0] % multiple else None
