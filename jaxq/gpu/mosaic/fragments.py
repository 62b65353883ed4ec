"""Where the tensor cores' operands lie: in each thread's registers, and in swizzled shared memory.

A warp's 32 lanes are 8 quads. Below, g is a thread's quad, t its place in that, and v how many values fill a register:
two of 16 bits, or four of 8.

    fragment of `mma`  register  rows     columns
    A, [16, 8v]        0         g        v from vt
                       1         g + 8    v from vt
                       2         g        v from vt + 4v
                       3         g + 8    v from vt + 4v
    B, [8v, 8]         0         v from vt       g
                       1         v from vt + 4v  g
    C, [16, 8]         0, 1      g        2t, 2t + 1
                       2, 3      g + 8    2t, 2t + 1

`wgmma` stacks its four warps' fragments to 64 rows. Its accumulator repeats C for each 8 columns, so that registers
4j to 4j + 3 hold columns 8j + 2t and the next. It reads B, and A unless that is in registers, from shared memory.

There, TMA swizzles rows of up to 128 bytes in runs of 16. With 128, run r of row i lies at place r ^ (i % 8).
"""

import jax
import numpy as np
from jax import Ref
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.indices import divide

QUAD = 4
SWIZZLE_BYTES = 128  # The most of a row that TMA swizzles. A stage of longer rows is [spans of K, rows, a span].


def accumulator_index(half: int, column: int) -> int:
    """The register for row `g + 8 * half`, and column `2t + column`."""
    return column // 8 * 4 + half * 2 + column % 2


def accumulator_columns(width: int) -> list[int]:
    """Those that a thread holds, from 2t on."""
    return [eight + one for eight in range(0, width, 8) for one in (0, 1)]


def swizzle(shape: tuple[int, ...], dtype: np.dtype) -> tuple[plgpu.Transform, ...]:
    return (plgpu.SwizzleTransform(shape[-1] * dtype.itemsize),)


def swizzled_address(smem: Ref, stage: jax.Array, row: jax.Array | int, byte: jax.Array) -> jax.Array:
    """Where [stages, spans, rows, a span] holds this byte of a row."""
    _, spans, rows, length = smem.shape
    width = length * smem.dtype.itemsize
    offset = (divide(byte, width) * rows + row) * width + (byte & (width - 1))
    start = ptx.shared_address(smem, swizzle(smem.shape, smem.dtype)) + stage * (spans * rows * width)
    return start + (offset ^ ((offset >> 3) & (width - 16)))


def load_16_bytes(name: str, first: int, address: str, within: int, offset: int) -> str:
    """Code that fills four registers, from `within` a swizzled row and `offset` bytes of whole rows further on."""
    registers = ptx.vector_of(f"{name}{first + index}" for index in range(4))
    return f"xor.b32 address, {address}, {within}; ld.shared.v4.b32 {registers}, [address + {offset}];"


def descriptor(name: str, address: str, offset: int, *, spans_apart: int = 0) -> str:
    """Code that describes to `wgmma` consecutive rows of 128 bytes, swizzled. A transposed one has several spans."""
    fields = (offset >> 4) + (spans_apart >> 4 << 16)
    return (
        f"{{ .reg .b32 low; bfe.u32 low, {address}, 4, 14; add.u32 low, low, {fields}; "
        f"mov.b64 {name}, {{low, {1 << 30 | 1024 >> 4}}}; }}"
    )
