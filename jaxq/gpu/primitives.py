"""The tile primitives as NVIDIA instructions, for either back end. They give the portable primitives' bits."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxq.formats.bits import BIAS, FRACTION_BITS, bits_of, from_bits, to_bits
from jaxq.formats.dtypes import F32, FP8_DTYPES, largest
from jaxq.formats.primitives import Primitives

Asm = Callable[..., jax.Array]  # Runs PTX on each element of some f32 arrays. `$0` is the result, and they follow.


def in_ptx(asm: Asm) -> Primitives:
    """For a back end whose casts to FP8 saturate by themselves."""
    return Primitives(
        widen=lambda x: x.astype(F32),
        narrow=lambda x, dtype: (x if dtype in FP8_DTYPES else _clip(asm, x, largest(dtype))).astype(dtype),
        multiply=jnp.multiply,
        divide=functools.partial(asm, "div.rn.f32 $0, $1, $2;"),
        divide_by_scale=functools.partial(_divide_by_scale, asm),
        line_of_magnitude=functools.partial(_line_of_magnitude, asm),
    )


def _clip(asm: Asm, x: jax.Array, bound: float) -> jax.Array:
    """To [-bound, bound] in one instruction, keeping NaN."""
    return asm(f"min.NaN.xorsign.abs.f32 $0, $1, 0f{bits_of(bound):08X};", x)


def _divide_by_scale(asm: Asm, x: jax.Array, scale: jax.Array, *, bounded: bool) -> jax.Array:
    """The fast path of `div.rn.f32`, with the reciprocal taken once for each scale and not for each value."""
    # With the divisor near 1 and the dividend bounded, no step overflows and the residual is exact.
    exponent = jnp.clip(to_bits(scale) >> FRACTION_BITS, 1, 2 * BIAS - 1)
    unit = from_bits((2 * BIAS - exponent) << FRACTION_BITS)
    dividend, divisor = _clip(asm, x * unit, 2.0**40) if bounded else x * unit, scale * unit
    reciprocal = asm(
        """{ .reg .f32 r, e;
        rcp.approx.ftz.f32 r, $1; neg.f32 e, $1; fma.rn.f32 e, e, r, 1.0; fma.rn.f32 $0, r, e, r; }""",
        divisor,
    )
    # The residual is negated last, which keeps the sign of a zero.
    return asm(
        """{ .reg .f32 q, e;
        mul.rn.f32 q, $1, $3; neg.f32 e, $1; fma.rn.f32 e, q, $2, e; neg.f32 e, e; fma.rn.f32 $0, e, $3, q; }""",
        dividend,
        divisor,
        reciprocal,
    )


def _line_of_magnitude(asm: Asm, x: jax.Array, slope: float, offset: float) -> jax.Array:
    """One instruction, which the compiler would not fuse."""
    constants = f"0f{bits_of(slope):08X}, 0f{bits_of(offset):08X}"
    return asm(f"{{ .reg .f32 size; abs.f32 size, $1; fma.rn.f32 $0, size, {constants}; }}", x)
