"""Products of a warpgroup's 64 rows, and the operands that go into them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Ref

from jaxq.formats.dtypes import F32
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.fragments import SWIZZLE_BYTES, descriptor, swizzle
from jaxq.gpu.mosaic.ptx import I32, NAMES, THREADS, vector_of
from jaxq.gpu.mosaic.tiling import WGMMA_M

_INSTRUCTION_BYTES = 32  # Of K.


class Matrix(NamedTuple):
    """Swizzled [spans, rows, a span] in shared memory. A product sums along its rows or, if transposed, down them."""

    address: jax.Array
    rows: int
    is_transposed: bool = False

    @staticmethod
    def among(smem: Ref, index: jax.Array) -> "Matrix":
        """One of several that lie in a row, such as a ring's stages."""
        _, spans, rows, _ = smem.shape
        start = ptx.shared_address(smem, swizzle(smem.shape, smem.dtype))
        return Matrix(start + index * (spans * rows * SWIZZLE_BYTES), rows)

    def transposed(self) -> "Matrix":
        """Only 16-bit types can be."""
        return self._replace(is_transposed=True)

    def described(self, name: str, k: int, dtype: np.dtype) -> str:
        """Code that puts in `name` a descriptor of one instruction's part, from the address in `$name`."""
        if self.is_transposed:
            return descriptor(name, f"${name}", k * SWIZZLE_BYTES, spans_apart=self.rows * SWIZZLE_BYTES)
        span, offset = divmod(k * dtype.itemsize, SWIZZLE_BYTES)
        return descriptor(name, f"${name}", span * self.rows * SWIZZLE_BYTES + offset)


class Product(NamedTuple):
    """`a @ b.T`, of [64, k] by [n, k], added to any `sums`. An `a` in registers comes from `as_operand`."""

    a: Matrix | jax.Array
    b: Matrix
    n: int
    k: int
    sums: jax.Array | None = None


def start(dtype: np.dtype, *products: Product) -> list[jax.Array]:
    """Their accumulators, which nothing may touch before `finish`."""
    lines, results = ["wgmma.fence.sync.aligned;"], {}
    arguments: dict[str, jax.Array] = {}
    for number, (a, b, n, depth, sums) in enumerate(products):
        left, right, own = f"a{number}", f"b{number}", f"sums{number}"
        results[own] = ptx.fragment_like(n // 2, F32)
        arguments |= {left: a.address if isinstance(a, Matrix) else a, right: b.address}
        arguments |= {} if sums is None else {own: ptx.as_fragment(sums)}
        flags = "".join(
            f", {each.is_transposed:d}" for each in (a, b) if isinstance(each, Matrix) and dtype.itemsize > 1
        )
        step, accumulator = _INSTRUCTION_BYTES // dtype.itemsize, vector_of(f"${own}[{i}]" for i in range(n // 2))
        lines.append(f".reg .b64 {left}, {right};")
        for k in range(0, depth, step):
            lines += [a.described(left, k, dtype)] if isinstance(a, Matrix) else []
            operand = left if isinstance(a, Matrix) else vector_of(f"${left}[{4 * k // step + i}]" for i in range(4))
            lines += [
                b.described(right, k, dtype),
                f"wgmma.mma_async.sync.aligned.m64n{n}k{step}.f32.{NAMES[dtype]}.{NAMES[dtype]} "
                f"{accumulator}, {operand}, {right}, {k > 0 or sums is not None:d}, 1, 1{flags};",
            ]
    return ptx.run("\n".join([*lines, "wgmma.commit_group.sync.aligned;"]), results, **arguments)


def finish(accumulators: Sequence[jax.Array], pending: int = 0) -> list[jax.Array]:
    """Waits for all but the `pending` last calls of `start`."""
    named = {f"sums{number}": each for number, each in enumerate(accumulators)}
    return ptx.run(f"wgmma.wait_group.sync.aligned {pending};", named, **named)


def multiply(dtype: np.dtype, *products: Product) -> list[jax.Array]:
    return finish(start(dtype, *products))


def as_operand(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Narrows an accumulator to the words of a left operand. For FP8, its columns are keys that were dealt out."""
    count, name = x.size // THREADS, NAMES[dtype]
    if dtype.itemsize == 1:
        pair = f"cvt.rn.satfinite.{name}x2.f32 {{}}, $x[{{}}], $x[{{}}];"
        firsts = [eight + two for eight, two in itertools.product(range(0, count, 8), (0, 2))]
        lines = [
            f"{pair.format('low', i + 1, i)} {pair.format('high', i + 5, i + 4)} mov.b32 $words[{word}], {{low, high}};"
            for word, i in enumerate(firsts)
        ]
    else:
        lines = [f"cvt.rn.{name}x2.f32 $words[{i // 2}], $x[{i + 1}], $x[{i}];" for i in range(0, count, 2)]
    return ptx.run(".reg .b16 low, high;" + "\n".join(lines), {"words": ptx.fragment_like(len(lines), I32)}, x=x)[0]


def store_operand(words: jax.Array, matrix: Matrix) -> None:
    """Puts a 16-bit [64, 64] from `as_operand` in shared memory. `wgmma` sees it after `sync`."""
    assert matrix.rows == WGMMA_M
    thread = ptx.thread_index()
    row = (thread >> 5 << 4) + (thread & 15)
    lines = [
        f"xor.b32 address, $first, {32 * run}; stmatrix.sync.aligned.m8n8.x4.shared.b16 [address], "
        f"{vector_of(f'$words[{4 * run + i}]' for i in range(4))};"
        for run in range(4)
    ]
    first = matrix.address + row * SWIZZLE_BYTES + ((((thread >> 4) & 1) ^ (row & 7)) << 4)
    ptx.run(f".reg .b32 address; {' '.join(lines)} fence.proxy.async.shared::cta;", {}, words=words, first=first)


def sync(warpgroup: jax.Array) -> None:
    """Its four warps meet."""
    ptx.run(f"bar.sync $barrier, {THREADS};", {}, barrier=ptx.FIRST_BARRIER + warpgroup)
