"""`pallas_call`, with what every Triton kernel here needs around it."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from jaxq.runtime.call import OFFSET_LIMIT
from jaxq.runtime.device import Device
from jaxq.runtime.shapes import pad_to

# Pallas Triton's offsets are signed 32-bit until an array passes 4 GiB, so they wrap in one-byte arrays of 2 to 4 GiB.
_WIDE_OFFSET_BYTES = 2**32


def launch(
    kernel: Callable[..., None],
    inputs: Sequence[tuple[jax.Array, pl.BlockSpec] | None],
    outputs: Sequence[tuple[jax.ShapeDtypeStruct, pl.BlockSpec]],
    *,
    name: str,
    grid: tuple[int, ...],
    device: Device,
    warps: int = 4,
    stages: int = 1,
    in_place: bool = False,
) -> list[jax.Array]:
    """Runs `kernel(*input_refs, *output_refs)`. An input of None reaches it as None.

    With `in_place`, the first output starts as the first input.
    """
    arrays = [None if entry is None else entry[0] for entry in inputs]
    results = [result for result, _ in outputs]
    pallas_call = pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(_addressable_shape(result), result.dtype) for result in results],
        grid=grid,
        in_specs=[None if entry is None else entry[1] for entry in inputs],
        out_specs=[spec for _, spec in outputs],
        input_output_aliases={0: 0} if in_place else {},
        compiler_params=plgpu.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=device.interprets,
        name=f"jaxq_{name}",
    )
    padded = pallas_call(*jax.tree.map(lambda array: pad_to(array, _addressable_shape(array)), arrays))
    return [array[tuple(map(slice, result.shape))] for array, result in zip(padded, results, strict=True)]


def load(ref: Ref, mask: jax.Array | None) -> jax.Array:
    """A block, with zeros where it hangs over the array's edge."""
    if mask is None:
        return ref[...]
    zeros = jnp.zeros(ref.shape, jnp.float32).astype(ref.dtype)
    return plgpu.load(ref, mask=mask, other=zeros)  # type: ignore[arg-type]


def store(ref: Ref, value: jax.Array, mask: jax.Array | None, eviction_policy: str | None = None) -> None:
    plgpu.store(ref, value, mask=mask, eviction_policy=eviction_policy)  # type: ignore[arg-type]


def inside(
    block: Sequence[int], index: Sequence[jax.Array | int], shape: Sequence[jax.Array | int]
) -> jax.Array | None:
    """Which elements of the block at `index` lie within `shape`; None if those of every block do."""
    masks = [
        lax.broadcasted_iota(jnp.int32, tuple(block), axis) < length - position * size
        for axis, (size, position, length) in enumerate(zip(block, index, shape, strict=True))
        if isinstance(length, jax.Array) or length % size
    ]
    return functools.reduce(jnp.logical_and, masks) if masks else None


def _addressable_shape(array: jax.Array | jax.ShapeDtypeStruct) -> tuple[int, ...]:
    """The array's shape, grown past 4 GiB if offsets would wrap in it. That costs a copy, but is right."""
    size = math.prod(array.shape)
    if size <= OFFSET_LIMIT or size * array.dtype.itemsize > _WIDE_OFFSET_BYTES:
        return array.shape
    axis = next(axis for axis, length in enumerate(array.shape) if length > 1)
    return (*array.shape[:axis], _WIDE_OFFSET_BYTES // math.prod(array.shape[axis + 1 :]) + 1, *array.shape[axis + 1 :])
