"""rmsquant, with the Hadamard transform on the tensor cores.

A row, read as a matrix V of `height` by `width`, transforms to `H_height @ V @ H_width`. Every step before
that only scales the row, so the scale is applied last and the transform need not wait for the norms.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxq.formats import nibbles
from jaxq.formats.bits import from_bits, to_bits
from jaxq.formats.format import BF16, F32
from jaxq.kernels.device import Device
from jaxq.kernels.triton.launch import launch
from jaxq.reference.rmsquant import NORM_EPS, within_row

_NARROWEST, _WIDEST = 256, 4096
_MOST_ROWS_PER_PROGRAM = 16
_PROGRAMS_PER_CORE = 4
_VALUES_PER_WARP = 512


def cannot_run(x: jax.Array, *_args: Any, **_options: Any) -> str | None:
    if _NARROWEST <= x.shape[1] <= _WIDEST:
        return None
    return f"needs a width from {_NARROWEST} to {_WIDEST}, not {x.shape[1]}"


def rmsquant(
    x: jax.Array,
    weight: jax.Array,
    permutation: jax.Array,
    signs: jax.Array,
    bounds: jax.Array,
    *,
    rms_eps: float,
    device: Device,
) -> tuple[jax.Array, jax.Array]:
    rows, size = x.shape
    width = 1 << (size.bit_length() - 1) // 2
    height = size // width
    # Rows of one program share the gathered weights, but few rows finish sooner side by side.
    group = min(max(rows // (device.cores * _PROGRAMS_PER_CORE), 1), _MOST_ROWS_PER_PROGRAM)
    inputs = x, weight, permutation.reshape(height, width), signs.reshape(height, width), bounds
    outputs = jax.ShapeDtypeStruct((rows, height, width // 2), jnp.uint8), jax.ShapeDtypeStruct((rows,), F32)
    packed, norms = launch(
        functools.partial(_kernel, group=group, rms_eps=rms_eps),
        [(array, pl.BlockSpec()) for array in (*inputs, _hadamard_matrix(height), _hadamard_matrix(width))],
        [(array, pl.BlockSpec()) for array in outputs],
        name="rmsquant",
        grid=(pl.cdiv(rows, group),),
        device=device,
        warps=max(1, size // _VALUES_PER_WARP),
    )
    return packed.reshape(rows, size // 2), norms


def _kernel(x_ref: Any, weight_ref: Any, *refs: Any, group: int, rms_eps: float) -> None:
    permutation_ref, signs_ref, bounds_ref, left_ref, right_ref, packed_ref, norms_ref = refs
    rows, size = x_ref.shape
    first = pl.program_id(0) * group
    first_x = x_ref[first, :]  # Asked for first, so that the row is in the cache when the permutation arrives.
    source, signs, weight = within_row(permutation_ref[...], size), signs_ref[...], weight_ref[...]
    left, right = left_ref[...], right_ref[...]
    bounds = [bounds_ref[index] for index in range(bounds_ref.shape[0])]
    shuffled_weight = weight_ref[source].astype(F32) * signs.astype(F32)

    def quantize_row(row: jax.Array, x: jax.Array) -> None:
        shuffled = x_ref[row, source].astype(F32) * shuffled_weight
        x = x.astype(F32)
        inverse_rms = lax.rsqrt(jnp.sum(x * x) / size + rms_eps)
        norm = jnp.sqrt(jnp.sum(jnp.square(x * inverse_rms * weight.astype(F32))))
        high, low = _bf16_parts(shuffled)
        high, low = _bf16_parts(_dot(left, low) + _dot(left, high))
        rotated = _dot(low, right) + _dot(high, right)
        scale = inverse_rms / ((norm + NORM_EPS) * math.sqrt(size))
        packed_ref[row] = nibbles.pack(nibbles.bucketize(rotated * scale, bounds))
        norms_ref[row] = norm

    if group == 1:
        quantize_row(first, first_x)
    else:
        pl.loop(first, jnp.minimum(first + group, rows))(lambda row: quantize_row(row, x_ref[row, :]))


_dot = functools.partial(jnp.dot, preferred_element_type=F32)


def _bf16_parts(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two bf16 arrays whose sum has x's first 16 bits: all of them, for a product of two bf16 values."""
    high = from_bits((to_bits(x) + 0x8000) & -0x10000)
    return high.astype(BF16), (x - high).astype(BF16)


def _hadamard_matrix(size: int) -> jax.Array:
    index = np.arange(size)
    return jnp.asarray(np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1).astype(BF16))
