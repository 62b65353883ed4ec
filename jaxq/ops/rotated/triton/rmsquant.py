"""rmsquant, with the Hadamard transform on the tensor cores.

A row, padded to a power of two and read as a matrix V, transforms to `left @ V @ right`, where both hold Hadamard
blocks. Every step before that only scales the row, so the scale is applied last and need not wait for the norms.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jax.experimental import pallas as pl

from jaxq.formats import nibbles, packing
from jaxq.formats.bits import from_bits, to_bits
from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.rotation import Rotation, hadamard_block, within_row
from jaxq.gpu.triton import ptx
from jaxq.gpu.triton.launch import launch, load, store
from jaxq.ops.rotated.reference import norm_eps
from jaxq.runtime.device import Device

_NARROWEST, _WIDEST, _MULTIPLE = 256, 16384, 64
_VALUES_PER_SM = 8192
_VALUES_PER_WARP = 512


def cannot_run(x: jax.Array, *_args: object, **_options: object) -> str | None:
    if _NARROWEST <= x.shape[1] <= _WIDEST and x.shape[1] % _MULTIPLE == 0:
        return None
    return f"needs a width from {_NARROWEST} to {_WIDEST} that is a multiple of {_MULTIPLE}, not {x.shape[1]}"


def rmsquant(
    x: jax.Array, weight: jax.Array | None, rotation: Rotation, bounds: jax.Array, *, rms_eps: float, device: Device
) -> tuple[jax.Array, jax.Array]:
    rows, size = x.shape
    padded, block = pl.next_power_of_2(size), hadamard_block(size)
    width = 1 << (padded.bit_length() - 1) // 2
    warps = max(1, padded // _VALUES_PER_WARP // (1 if padded < 4096 else 2))  # More would repeat a dot's rows.
    # The rows of one program share the gathered weights.
    programs = min(rows, device.sm_count * max(1, _VALUES_PER_SM // padded))
    left = _hadamard_blocks(padded // width, block // width) if block > width else None
    inputs = x, weight, *rotation, bounds, left, _hadamard_blocks(width, min(block, width))
    outputs = jax.ShapeDtypeStruct((rows, size // 2), jnp.uint8), jax.ShapeDtypeStruct((rows,), F32)
    packed, norms = launch(
        functools.partial(_kernel, programs=programs, rms_eps=rms_eps, interprets=device.interprets),
        [None if array is None else (array, pl.BlockSpec()) for array in inputs],
        [(array, pl.BlockSpec()) for array in outputs],
        name="rmsquant",
        grid=(programs,),
        device=device,
        warps=warps,
    )
    return packed, norms


def _kernel(x_ref: Ref, weight_ref: Ref, *refs: Ref, programs: int, rms_eps: float, interprets: bool) -> None:
    permutation_ref, signs_ref, bounds_ref, left_ref, right_ref, packed_ref, norms_ref = refs
    (rows, size), width = x_ref.shape, right_ref.shape[0]
    height = pl.next_power_of_2(size) // width
    (in_order, in_row), (in_matrix, in_real) = _places((height * width,), size), _places((height, width), size)
    bytes_in_matrix, real_bytes = _places((height, width // 2), size // 2)

    def read(row: jax.Array) -> jax.Array:
        return load(x_ref.at[row, in_order], in_row)

    first = pl.program_id(0)
    first_x = read(first)  # Asked for first, so that the row is in the cache when the permutation arrives.
    source = within_row(load(permutation_ref.at[in_matrix], in_real), size)
    factors = load(signs_ref.at[in_matrix], in_real).astype(F32)
    if weight_ref is not None:
        weight, factors = load(weight_ref.at[in_order], in_row), factors * weight_ref[source].astype(F32)
    in_pairs = not interprets and all(ref.dtype == BF16 for ref in (x_ref, weight_ref) if ref is not None)
    factors = factors.astype(BF16 if in_pairs else F32)
    left, right = None if left_ref is None else left_ref[...], right_ref[...]
    bounds = [bounds_ref[index] for index in range(bounds_ref.shape[0])]

    def quantize_row(row: jax.Array, x: jax.Array) -> jax.Array:
        shuffled = x_ref[row, source]
        parts = ptx.exact_product(shuffled, factors) if in_pairs else _in_parts(shuffled.astype(F32) * factors)
        normed, inverse_rms = x.astype(F32), jnp.float32(1)
        if weight_ref is not None:
            inverse_rms = lax.rsqrt(jnp.sum(normed * normed) / size + rms_eps)
            normed = normed * inverse_rms * weight.astype(F32)
        norm = jnp.sqrt(jnp.sum(normed * normed))
        if left is not None:
            parts = _in_parts(functools.reduce(jnp.add, (_dot(left, part) for part in parts)))
        rotated = functools.reduce(jnp.add, (_dot(part, right) for part in parts))
        following = read(jnp.minimum(row + programs, rows - 1))  # Only now, since a dot waits for every load.
        scale = inverse_rms / ((norm + norm_eps(weight_ref is not None)) * hadamard_block(size) ** 0.5)
        codes = packing.pack(nibbles.bucketize(rotated * scale, bounds))
        store(packed_ref.at[row, bytes_in_matrix], codes, real_bytes)
        norms_ref[row] = norm
        return following

    def take_turn(turn: jax.Array, x: jax.Array) -> jax.Array:
        return quantize_row(first + turn * programs, x)

    if programs == rows:
        quantize_row(first, first_x)
    else:
        lax.fori_loop(np.int32(0), lax.div(rows - first + programs - 1, np.int32(programs)), take_turn, first_x)


_dot = functools.partial(jnp.dot, preferred_element_type=F32)


def _places(shape: tuple[int, ...], size: int) -> tuple[jax.Array, jax.Array | None]:
    """The indices of a row that is read in this shape, and which are not padding, if any is."""
    places = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    if len(shape) == 2:
        places += lax.broadcasted_iota(jnp.int32, shape, 0) * shape[1]
    return places, None if places.size == size else places < size


def _in_parts(x: jax.Array) -> list[jax.Array]:
    """Two bf16 arrays, the smaller first, whose sum has x's first 16 bits: all, for a product of two bf16 values."""
    high = from_bits((to_bits(x) + 0x8000) & -0x10000)
    return [(x - high).astype(BF16), high.astype(BF16)]


def _hadamard_blocks(size: int, block: int) -> jax.Array:
    row, column = np.ogrid[:size, :size]
    signs = np.where(np.bitwise_count(row & column & (block - 1)) % 2, -1, 1)
    return jnp.asarray((signs * ((row ^ column) < block)).astype(BF16))
