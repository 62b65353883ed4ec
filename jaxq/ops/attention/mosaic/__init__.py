"""Attention on Hopper's tensor cores. These functions bring its arrays to the shapes that the kernels take."""

import math

import jax

from jaxq.formats.dtypes import F32
from jaxq.ops.attention import reference
from jaxq.ops.attention.mask import Mask
from jaxq.ops.attention.mosaic import backward, casts, forward, fp8
from jaxq.ops.attention.mosaic.problem import WIDTHS, Problem, padded
from jaxq.ops.attention.reference import Operands, Rows, Softmax
from jaxq.ops.attention.rounding import TILE, Rounding
from jaxq.runtime.device import Device
from jaxq.runtime.kernel import Kernel, Kernels
from jaxq.runtime.shapes import pad_to


def attend(
    operands: Operands,
    mask: Mask,
    sinks: jax.Array | None,
    *,
    rounding: Rounding | None,
    scale: float,
    keeps: bool,
    device: Device,
) -> tuple[jax.Array, Softmax | None]:
    q, (problem, operands) = operands.q, padded(operands, mask, rounding, scale, device)
    sinks = None if sinks is None else _by_head(sinks, problem)
    outputs = []
    if rounding and rounding.on_fp8_cores:
        outputs.append(fp8.attend(problem, casts.to_fp8(operands, rounding, device), sinks))
    formats = [rounding.p] if rounding and not outputs else []
    formats_and_smooth = [*formats, None] if keeps or not rounding else formats
    if formats_and_smooth:
        wide = casts.to_16_bits(operands, rounding, device)
        more, top, total = forward.in_16_bits(problem, wide, sinks, formats_and_smooth)
        outputs += more
    if not keeps:
        return _like(outputs[0], q), None
    top, total = (each.reshape(len(q), problem.heads, -1)[..., : q.shape[1]] for each in (top, total))
    return _like(outputs[0], q), Softmax(_like(outputs[-1], q), top, total)


def pull_back(
    operands: Operands,
    mask: Mask,
    rows: Rows,
    cotangent: jax.Array,
    *,
    rounding: Rounding | None,
    scale: float,
    device: Device,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    problem, whole = padded(operands, mask, rounding, scale, device)
    wide = casts.to_16_bits(whole, rounding, device)
    d_out = pad_to(cotangent, whole.q.shape).astype(wide[0].dtype).reshape(problem.like_q.shape)
    arguments = problem, wide, d_out, Rows(*(_by_head(each, problem) for each in rows))
    dk, dv = backward.of_keys_and_values(*arguments)
    return _like(backward.of_queries(*arguments), operands.q), _like(dk, operands.k), _like(dv, operands.v)


def cannot_run(operands: Operands, *_args: object, rounding: Rounding | None, **_options: object) -> str | None:
    q, k = operands.q, operands.k
    if q.shape[3] > WIDTHS[-1]:
        return f"takes heads up to {WIDTHS[-1]} wide, not {q.shape[3]}"
    if rounding is None and q.dtype == F32:
        return "multiplies in 16 bits, which would round float32 although format is None"
    if len(q) * q.shape[2] * (max(q.shape[1], k.shape[1]) + TILE) * 2 >= 2**31:
        return f"counts rows in 32 bits, and q has {math.prod(q.shape[:3])}"
    return None


def cannot_run_on(device: Device) -> str | None:
    if device.interprets:
        return "is written in PTX, which a CPU cannot interpret"
    return device.cannot_run_mosaic() or (None if device.runs_mosaic_ptx else "needs jax 0.11")


def _by_head(rows: jax.Array, problem: Problem) -> jax.Array:
    return pad_to(rows.reshape(-1, rows.shape[2]), (problem.batch * problem.heads, problem.queries))


def _like(result: jax.Array, x: jax.Array) -> jax.Array:
    return result.reshape(*result.shape[:2], x.shape[2], -1)[:, : x.shape[1], :, : x.shape[3]]


KERNELS: Kernels = {
    reference.attend: Kernel(attend, cannot_run, cannot_run_on=cannot_run_on),
    reference.pull_back: Kernel(pull_back, cannot_run, cannot_run_on=cannot_run_on),
}
