"""Threads that each hold plain scalars, for a kernel whose work is moving single values about.

Shared memory is one array of f32. A place in it is a thread's own offset in bytes, plus a constant one.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref

from jaxq.formats.dtypes import BF16, F16, F32
from jaxq.formats.minifloat import widen
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.indices import divide
from jaxq.gpu.mosaic.ptx import I32, WARP, vector_of

MOST_GROUPS = 16 - ptx.FIRST_BARRIER
RUN = 4  # The values that a thread moves at once.
_WIDEN = {
    F32: "mov.b32 $v0, $word;",
    BF16: "shl.b32 $v0, $word, 16; and.b32 $v1, $word, 0xFFFF0000;",
    F16: ".reg .b16 low, high; mov.b32 {low, high}, $word; cvt.f32.f16 $v0, low; cvt.f32.f16 $v1, high;",
}

Address = tuple[jax.Array, int]


class Threads:
    """A thread group of `count`, in whole warps. Each of a CTA's groups has a barrier, and a row of `shared`."""

    def __init__(self, count: int, shared: Ref) -> None:
        thread = ptx.scalar("mov.u32 $result, %tid.x;")
        # The shuffle tells ptxas that a warp never diverges on its group.
        self.group = ptx.scalar(f"shfl.sync.idx.b32 $result, $group, 0, {WARP - 1}, -1;", group=divide(thread, count))
        self.index = thread - self.group * count
        self._count = count
        self._shared = ptx.shared_address(shared) + self.group * (shared.shape[1] * F32.itemsize)

    def load(self, ref: Ref, index: jax.Array) -> jax.Array:
        """An element of a global vector: int32, or else as f32."""
        bits = ptx.load_bits(ref, index)
        return bits if ref.dtype == I32 else ptx.as_f32(bits, ref.dtype)

    def start_run(self, ref: Ref, row: jax.Array, column: jax.Array) -> list[jax.Array]:
        """The words of a run in a row of a global matrix. Nothing waits for them until `finish_run`."""
        names = _names(ref.dtype.itemsize)
        code = _element(ref) + f"ld.global.nc.v{len(names)}.b32 {_registers(names)}, [address];"
        return ptx.run(code, _scalars(names, I32), ref=ref, row=row, column=column)

    def finish_run(self, words: Sequence[jax.Array], dtype: np.dtype) -> list[jax.Array]:
        """As f32."""
        results = _scalars(_names(RUN // len(words)), F32)
        return [value for word in words for value in ptx.run(_WIDEN[dtype], results, word=word)]

    def store(self, ref: Ref, row: jax.Array, column: jax.Array, words: Sequence[jax.Array], where: jax.Array) -> None:
        _store(_element(ref), "global", words, where, ref=ref, row=row, column=column)

    def get(self, places: Sequence[Address], run: int = 1) -> list[jax.Array]:
        """A run of values from each place in shared memory."""
        names, kind = _names(len(places) * run), f"v{run}.f32" if run > 1 else "f32"
        code = "".join(
            f"ld.shared.{kind} {_registers(names[run * number : run * (number + 1)])}, [$at{number} + {offset}];"
            for number, (_, offset) in enumerate(places)
        )
        addresses = {f"at{number}": self._shared + own for number, (own, _) in enumerate(places)}
        return ptx.run(code, _scalars(names, F32), **addresses)

    def put(self, place: Address, values: Sequence[jax.Array], where: jax.Array) -> None:
        code = f".reg .b32 address; add.s32 address, $at, {place[1]};"
        _store(code, "shared", values, where, at=self._shared + place[0])

    def shuffle_xor(self, value: jax.Array, distance: int) -> jax.Array:
        """That of the thread whose index differs in this bit, within a warp."""
        return ptx.scalar(f"shfl.sync.bfly.b32 $result, $value, {distance}, {WARP - 1}, -1;", F32, value=value)

    def multiply_add(self, a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
        """Mosaic would not fuse them."""
        return ptx.scalar("fma.rn.f32 $result, $a, $b, $c;", F32, a=a, b=b, c=c)

    def sync(self) -> None:
        ptx.run(f"bar.sync $barrier, {self._count};", {}, barrier=ptx.FIRST_BARRIER + self.group)


class InterpretedThreads(Threads):
    """The same in jax.numpy, for the CPU: a scalar is a vector over the threads, and refs are arrays."""

    def __init__(self, count: int, shared: int) -> None:
        self.index, self._memory = jnp.arange(count, dtype=I32), jnp.full(shared, np.nan, F32)

    def load(self, ref: Ref, index: jax.Array) -> jax.Array:
        return ref[index] if ref.dtype == I32 else ref[index].astype(F32)

    def start_run(self, ref: Ref, row: jax.Array, column: jax.Array) -> list[jax.Array]:
        return [ref[row, column + offset] for offset in range(RUN)]

    def finish_run(self, words: Sequence[jax.Array], dtype: np.dtype) -> list[jax.Array]:
        return list(widen(jnp.stack(words)))

    def get(self, places: Sequence[Address], run: int = 1) -> list[jax.Array]:
        return list(self._memory[jnp.concatenate([self._indices(place, run) for place in places])])

    def put(self, place: Address, values: Sequence[jax.Array], where: jax.Array) -> None:
        indices = jnp.where(where[None], self._indices(place, len(values)), len(self._memory))
        self._memory = self._memory.at[indices].set(jnp.stack(values), mode="drop")

    def shuffle_xor(self, value: jax.Array, distance: int) -> jax.Array:
        return value[self.index ^ distance]

    def multiply_add(self, a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
        return a * b + c

    def sync(self) -> None:
        """They are never apart."""

    def _indices(self, place: Address, run: int) -> jax.Array:
        return ((place[0] + place[1]) >> 2)[None] + np.arange(run, dtype=I32)[:, None]


def _names(count: int) -> list[str]:
    return [f"v{index}" for index in range(count)]


def _scalars(names: Sequence[str], dtype: np.dtype) -> dict[str, jax.ShapeDtypeStruct]:
    return dict.fromkeys(names, jax.ShapeDtypeStruct((), dtype))


def _registers(names: Sequence[str]) -> str:
    return vector_of(f"${name}" for name in names)


def _element(ref: Ref) -> str:
    """Code for the `address` of `$ref[$row, $column]`, in 64 bits."""
    size = ref.dtype.itemsize
    return f""".reg .b64 address; cvta.to.global.u64 address, $ref;
    mad.wide.u32 address, $row, {ref.shape[-1] * size}, address; mad.wide.u32 address, $column, {size}, address;"""


def _store(
    address: str, space: str, words: Sequence[jax.Array], where: jax.Array, **arguments: jax.Array | Ref
) -> None:
    names, kind = _names(len(words)), f"v{len(words)}.b32" if len(words) > 1 else "b32"
    code = f".reg .pred p; setp.ne.s32 p, $where, 0; @p st.{space}.{kind} [address], {_registers(names)};"
    ptx.run(address + code, {}, where=where.astype(I32), **dict(zip(names, words, strict=True)), **arguments)
