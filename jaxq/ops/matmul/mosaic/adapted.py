"""Products that the packed kernel takes only after a copy of their operands: into bf16 parts, or to pad K."""

import dataclasses
import functools
import itertools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.bits import from_bits, to_bits
from jaxq.formats.dtypes import BF16, F16, F32
from jaxq.formats.minifloat import widen
from jaxq.formats.qarray import Operand, QArray
from jaxq.ops.matmul import reference
from jaxq.ops.matmul.mosaic.packed import linear as packed
from jaxq.runtime.device import Device
from jaxq.runtime.groups import Groups
from jaxq.runtime.padding import Extent
from jaxq.runtime.shapes import pad_to, round_up


def cannot_run(x: Operand, w: Operand, _bias: object, groups: Groups | None, **options: object) -> str | None:
    x, w = jax.eval_shape(lambda x, w: _adapted(x, w, groups)[0], x, w)
    return packed.cannot_run(x, w, None, groups, **options)  # type: ignore[arg-type]


def yields_to_triton(x: Operand, w: Operand, _bias: object, groups: Groups | None, **_options: object) -> str:
    return f"would copy its operands, since it {packed.cannot_take(x, w, groups)}"


def linear(
    x: Operand,
    w: Operand,
    bias: jax.Array | None,
    groups: Groups | None,
    *,
    out_dtype: np.dtype,
    fast_accum: bool,
    device: Device,
    extent: Extent | None = None,
) -> jax.Array:
    product = functools.partial(packed.linear, groups=groups, fast_accum=fast_accum, device=device, extent=extent)
    *smaller, largest = _adapted(x, w, groups)
    if not smaller:
        return product(*largest, bias, out_dtype=out_dtype)
    sums = [*(product(*each, None, out_dtype=F32) for each in smaller), product(*largest, bias, out_dtype=F32)]
    # A part of zero times an infinite weight must not spoil the sum.
    total = jnp.where(jnp.isfinite(sums[-1]), functools.reduce(operator.add, sums), sums[-1])
    return reference.epilogue_in_xla(total, jnp.float32(1), None, out_dtype)


def _adapted(x: Operand, w: Operand, groups: Groups | None) -> list[tuple[Operand, Operand]]:
    """Pairs of operands whose products add up to that of x and w, the largest last."""
    x, w = (_padded(each, round_up(w.shape[-1], packed.K_MULTIPLE)) for each in (x, w))
    if packed.cannot_take(x, w, groups) is None:
        return [(x, w)]
    return list(itertools.product(_bf16_parts(x), [w] if isinstance(w, QArray) else _bf16_parts(w)))


def _bf16_parts(operand: Operand) -> list[Operand]:
    """They add up to it exactly, the smallest first."""
    rest, dtype = (reference.decode(operand), F32) if isinstance(operand, QArray) else (widen(operand), operand.dtype)
    parts: list[Operand] = []
    for _ in range({BF16: 1, F16: 2}.get(dtype, 3)):
        high = jnp.where(jnp.isnan(rest), rest, from_bits(to_bits(rest) & -0x10000))
        parts.insert(0, high.astype(BF16))
        rest = jnp.where(jnp.isfinite(rest), rest - high, 0)
    return parts


def _padded(operand: Operand, k: int) -> Operand:
    """With zeros, under each row's last scale."""
    shape = (*operand.shape[:-1], k)
    if not isinstance(operand, QArray):
        return pad_to(operand, shape)
    format, scales = operand.format, operand.scales
    if format.block[1] and (missing := math.ceil(k / format.block[1]) - scales.shape[-1]):
        scales = jnp.concatenate([scales, *[scales[..., -1:]] * missing], -1)
    codes = pad_to(operand.codes, (*shape[:-1], k // format.codes_per_byte))
    return dataclasses.replace(operand, codes=codes, scales=scales)
