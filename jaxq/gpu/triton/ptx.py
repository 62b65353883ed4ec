"""PTX inside a Triton kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import triton as plgpu

from jaxq.formats.dtypes import BF16, E2M1, F32
from jaxq.formats.primitives import PORTABLE, Primitives
from jaxq.gpu.primitives import in_ptx
from jaxq.runtime.device import Device


def _asm(code: str, *args: jax.Array) -> jax.Array:
    args = tuple(jnp.broadcast_arrays(*args))
    result = jax.ShapeDtypeStruct(args[0].shape, F32)
    return plgpu.elementwise_inline_asm(
        code, args=args, constraints="=f" + ",f" * len(args), pack=1, result_shape_dtypes=[result]
    )[0]


def on_registers(code: str, dtype: np.dtype, *args: jax.Array) -> jax.Array:
    """For narrow types, of which the result and each argument have as many values as fill a register."""
    result = jax.ShapeDtypeStruct(args[0].shape, dtype)
    return plgpu.elementwise_inline_asm(
        code, args=args, constraints="=r" + ",r" * len(args), pack=4 // dtype.itemsize, result_shape_dtypes=[result]
    )[0]


def _decode_e2m1(packed: jax.Array, shift: int) -> jax.Array:
    """The bf16 value of the nibble `shift` bits up in each byte, two values to an instruction.

    One product puts a nibble's sign and its other bits in their places in a bf16, which is then 2**-126 of its value.
    """
    code = f"{{ .reg .b32 bytes, unit, zero; shr.b32 bytes, $2, {shift};"
    code += "mov.b32 unit, 0x7E807E80; mov.b32 zero, 0x80008000;"
    for out, selector in (("$0", "0x4140"), ("$1", "0x4342")):
        code += f"""
        prmt.b32 {out}, bytes, 0, {selector}; and.b32 {out}, {out}, 0x000F000F; mul.lo.u32 {out}, {out}, 0x1040;
        and.b32 {out}, {out}, 0x81C081C0; fma.rn.bf16x2 {out}, {out}, unit, zero;"""
    result = jax.ShapeDtypeStruct(packed.shape, BF16)
    return plgpu.elementwise_inline_asm(
        code + "}", args=[packed], constraints="=r,=r,r", pack=4, result_shape_dtypes=[result]
    )[0]


def exact_product(x: jax.Array, y: jax.Array) -> list[jax.Array]:
    """Of bf16 values, as two that add up to it, the smaller first."""
    high = on_registers("{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }", BF16, x, y)
    code = "{ .reg .b32 negated; neg.bf16x2 negated, $3; fma.rn.bf16x2 $0, $1, $2, negated; }"
    return [on_registers(code, BF16, x, y, high), high]


NIBBLE_DECODERS = {E2M1: _decode_e2m1}  # Faster than the element's own `decode`.

PTX = in_ptx(_asm)


def primitives_for(device: Device) -> Primitives:
    return PORTABLE if device.interprets else PTX
