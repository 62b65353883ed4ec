"""The scale rules. An amax is given as its bits (`bits.magnitude`), and an E8M0 scale as its byte."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from jaxq.formats.bits import (
    BIAS,
    FRACTION,
    FRACTION_BITS,
    INFINITY,
    NAN,
    SMALLEST_NORMAL,
    bits_of,
    from_bits,
    infinity_to_nan,
    magnitude,
    nan_unless,
    to_bits,
)
from jaxq.formats.dtypes import E4M3, E8M0, F32, largest
from jaxq.formats.format import Format
from jaxq.formats.primitives import Primitives

E8M0_NAN = 255
_SMALLEST_E4M3 = 2.0**-9
_LEAST_E8M0 = bits_of(2.0**-BIAS)


def amax(values: jax.Array, axis: tuple[int, ...] | None = None, *, finite_only: bool = False) -> jax.Array:
    """The bits of the largest magnitude over some axes, which stay in place."""
    sizes = magnitude(values)
    if finite_only:  # For a global scale, which a NaN must not spoil.
        sizes = jnp.where(sizes < INFINITY, sizes, 0)
    reduced = range(values.ndim) if axis is None else [each % values.ndim for each in axis]
    # Triton reduces an array that has an axis of length 1 only after a detour through shared memory.
    long_axes = [each for each, length in enumerate(values.shape) if length != 1]
    sizes = sizes.squeeze([each for each in range(values.ndim) if each not in long_axes])
    top = jnp.max(sizes, [index for index, each in enumerate(long_axes) if each in reduced], initial=0)
    return top.reshape([1 if each in reduced else length for each, length in enumerate(values.shape)])


def f32_scale(amax: jax.Array, format: Format, primitives: Primitives, *, overshoots: bool = False) -> jax.Array:
    """The f32 that takes an amax to the top of the format's range: a block's scale, or a global scale."""
    top = (format.codes.largest + overshoots * format.codes.overshoot) * (largest(E4M3) if format.two_level else 1)
    scale = primitives.divide(from_bits(_floored(amax, format)), jnp.full(amax.shape, top, F32))
    return nan_unless(amax < INFINITY, from_bits(jnp.maximum(to_bits(scale), SMALLEST_NORMAL)))


def wide_scale(amax: jax.Array, format: Format, primitives: Primitives, *, upwards: bool) -> jax.Array:
    """A block's scale in f32 or 16 bits. Rounded `upwards`, it clips nothing."""
    scale = f32_scale(amax, format, primitives, overshoots=not upwards)
    if format.scale_dtype == F32:
        return scale
    info = ml_dtypes.finfo(format.scale_dtype)
    bits, dropped = jnp.maximum(to_bits(scale), bits_of(float(info.smallest_normal))), FRACTION >> info.nmant
    bits = (bits + dropped) & ~dropped if upwards else bits
    return primitives.narrow(nan_unless(amax < INFINITY, from_bits(bits)), format.scale_dtype)


def fixed_scale(scale: jax.Array) -> jax.Array:
    """A caller's scale, or NaN unless it is positive and finite, which cannot be checked while tracing."""
    return nan_unless((to_bits(scale) > 0) & (to_bits(scale) < INFINITY), scale)


def e8m0_scale(amax: jax.Array, format: Format) -> jax.Array:
    """Each rule is an increment that carries into the amax's exponent exactly when the rule rounds up."""
    top = bits_of(format.codes.largest)
    increments: dict[str, int | np.integer] = {
        "floor": 0,
        "ceil": FRACTION,
        "rceil": FRACTION - (top & FRACTION),
        "even": 1 << (FRACTION_BITS - 1 - format.codes.range.fraction_bits),
    }
    byte = ((_floored(amax, format) + increments[format.rule]) >> FRACTION_BITS) - ((top >> FRACTION_BITS) - BIAS)
    return jnp.where(amax < INFINITY, jnp.maximum(byte, 0), E8M0_NAN).astype(jnp.uint8)


def e8m0_reciprocal(scale: jax.Array) -> jax.Array:
    byte = scale.astype(jnp.int32)
    return nan_unless(byte != E8M0_NAN, from_bits(jnp.maximum((2 * BIAS - byte) << FRACTION_BITS, _LEAST_E8M0)))


def e4m3_scale(
    amax: jax.Array, global_scale: jax.Array, format: Format, primitives: Primitives, *, upwards: bool
) -> jax.Array:
    """NVFP4's block scale, in ModelOpt's order of operations. Rounded `upwards`, it clips nothing."""
    amax = _floored(amax, format)
    unit = primitives.multiply(jnp.full(global_scale.shape, format.codes.largest, F32), global_scale)
    ideal = to_bits(primitives.divide_by_scale(from_bits(amax), unit, bounded=True))
    ideal = jnp.where(
        amax <= _largest_vanishing_dividend(unit), bits_of(1.0), jnp.maximum(ideal, bits_of(_SMALLEST_E4M3))
    )
    if upwards:
        dropped = FRACTION >> ml_dtypes.finfo(E4M3).nmant
        ideal = (to_bits(jnp.ceil(from_bits(ideal) * (1 / _SMALLEST_E4M3)) * _SMALLEST_E4M3) + dropped) & ~dropped
    return primitives.narrow(nan_unless(amax < INFINITY, from_bits(ideal)), E4M3)


def multiplier(scale: jax.Array, global_scale: jax.Array | None, format: Format, primitives: Primitives) -> jax.Array:
    """`scale * global_scale` as f32, and NaN where that is not finite."""
    if format.scale_dtype == E8M0:
        byte = lax.bitcast_convert_type(scale, jnp.uint8).astype(jnp.int32)
        return from_bits(jnp.where(byte == E8M0_NAN, NAN, jnp.maximum(byte << FRACTION_BITS, _LEAST_E8M0)))
    value = primitives.widen(scale)
    return infinity_to_nan(value if global_scale is None else primitives.multiply(value, global_scale))


def _largest_vanishing_dividend(divisor: jax.Array) -> jax.Array:
    """The bits of `divisor * 2**-150`, rounded down: up to there, an f32 quotient is zero."""
    bits = to_bits(divisor) - (150 << FRACTION_BITS)
    subnormal = ((bits & FRACTION) | SMALLEST_NORMAL) >> jnp.clip(1 - (bits >> FRACTION_BITS), 0, 31)
    return jnp.where(bits < SMALLEST_NORMAL, subnormal, bits)


def _floored(amax: jax.Array, format: Format) -> jax.Array:
    return jnp.maximum(amax, bits_of(format.amax_floor)) if format.amax_floor else amax
