"""PTX inside a Mosaic GPU kernel, for what Pallas cannot say about single threads.

A scalar is one register, which may differ from thread to thread. A vector is a fragment: some registers of each thread,
whose order only the code gives meaning to. Pallas can still work on it element by element.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.dtypes import BF16, E4M3, E5M2, F16, F32
from jaxq.formats.typing import PyTree
from jaxq.gpu.primitives import in_ptx
from jaxq.runtime import private_jax
from jaxq.runtime.private_jax import Lowered, Register

I32 = np.dtype(np.int32)
THREADS, WARP = 128, 32
FIRST_BARRIER = 9  # Of the named barriers that are free. Mosaic has one for the CTA, and one for each warpgroup.
NAMES = {E4M3: "e4m3", E5M2: "e5m2", BF16: "bf16", F16: "f16", F32: "f32", I32: "s32"}

Like = jax.Array | jax.ShapeDtypeStruct

# Where Pallas can be told, it takes any other ref as written, and refuses a kernel's input there.
_READ_ONLY = plgpu.RefType(**{"write": False} if hasattr(plgpu.RefType, "write") else {})  # type: ignore[arg-type]


def run(code: str, results: Mapping[str, Like], **arguments: jax.Array | Ref) -> list[jax.Array]:
    """Runs code in which `$name` is a scalar or a global ref's address, and `$name[i]` is a register of a fragment.

    `results` holds a shape and a dtype for each name that the code writes. A name in both is updated in place.
    """
    types = {name: _type(each.shape, each.dtype) for name, each in results.items()}
    ref = plgpu.RefType() if "st.global" in code else _READ_ONLY
    kinds = [
        _type(each.shape, each.dtype).layout if isinstance(each, jax.Array) else ref for each in arguments.values()
    ]

    @plgpu.inline_mgpu(arg_types=tuple(kinds), return_type=list(types.values()))
    def emit(_context: object, *values: Lowered) -> list[Lowered]:
        inputs: dict[str, Register] = {}
        for (name, argument), value in zip(arguments.items(), values, strict=True):
            keys = _keys(name, argument.shape if isinstance(argument, jax.Array) else ())
            inputs |= zip(keys, private_jax.registers_of(value), strict=True)
        outputs = {key: each.dtype for name, each in types.items() for key in _keys(name, each.shape)}
        order = [*outputs, *inputs]
        numbered = re.sub(r"\$(\w+(?:\[\d+\])?)", lambda name: f"${order.index(name[1])}", code)
        written = private_jax.inline_ptx("{\n" + numbered + "\n}", outputs, inputs)
        return [
            private_jax.array_of([written[key] for key in _keys(name, each.shape)], each)
            for name, each in types.items()
        ]

    return emit(*arguments.values())


def scalar(code: str, dtype: np.dtype = I32, **arguments: jax.Array | Ref) -> jax.Array:
    """The `$result` of some code."""
    return run(code, {"result": jax.ShapeDtypeStruct((), dtype)}, **arguments)[0]


def elementwise(code: str, *arguments: jax.Array, dtype: np.dtype | None = None) -> jax.Array:
    """On fragments of one size. `$0` is the result, by default of the first one's type, and the arguments follow."""
    named = {f"operand{number}": as_fragment(each) for number, each in enumerate(arguments, 1)}
    lines = [re.sub(r"\$(\d)", rf"$operand\1[{index}]", code) for index in range(arguments[0].size // THREADS)]
    result = jax.ShapeDtypeStruct(arguments[0].shape, dtype or arguments[0].dtype)
    return run("\n".join(lines), {"operand0": result}, **named)[0]


PRIMITIVES = in_ptx(elementwise)


def vector_of(registers: Iterable[str]) -> str:
    return "{" + ", ".join(registers) + "}"


def thread_index() -> jax.Array:
    """Within the warpgroup."""
    return scalar("mov.u32 $result, %tid.x;") & (THREADS - 1)


def fragment_like(count: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    """So many registers in each thread."""
    return jax.ShapeDtypeStruct((count * THREADS,), dtype)


def zeros(count: int, dtype: np.dtype = F32) -> jax.Array:
    return as_fragment(jnp.zeros(count * THREADS, dtype))


def take(sources: Sequence[jax.Array], indices: Sequence[int], run: int = 1) -> jax.Array:
    """A fragment of these registers, counted through some scalars and fragments. It costs no instruction.

    Pallas works on `run` neighbours at once. PTX takes only a fragment with runs of one, or `as_words` of another.
    """
    return _rearranged(sources, indices, _type((len(indices) * THREADS,), sources[0].dtype, run))


def as_accumulator(fragment: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """The results of some `wgmma`s, one below another, as a matrix that Pallas understands."""
    return array_of(fragment, shape, plgpu.Layout.WGMMA, range(fragment.size // THREADS))


def fragment_of(array: jax.Array, layout: PyTree, indices: Sequence[int]) -> jax.Array:
    """`take`, from an array in one of Pallas's layouts."""
    return _rearranged([array], indices, _type((len(indices) * THREADS,), array.dtype), layout)


def array_of(fragment: jax.Array, shape: tuple[int, ...], layout: PyTree, indices: Sequence[int]) -> jax.Array:
    """`take`, into such an array."""
    return _rearranged([as_fragment(fragment)], indices, plgpu.ShapeDtypeStruct(shape, fragment.dtype, layout))


def scalar_of(array: jax.Array) -> jax.Array:
    """The value of an array that has only one."""
    return _rearranged([array], [0], _type((), array.dtype), plgpu.Layout.WG_SPLAT(array.shape))


def as_words(fragment: jax.Array, run: int) -> jax.Array:
    """The bits of each 32-bit value, or of each run of narrower ones."""
    count = fragment.size // (1 if fragment.dtype.itemsize == I32.itemsize else run)
    words = _type((count,), I32)

    @plgpu.inline_mgpu(arg_types=(_type(fragment.shape, fragment.dtype, run).layout,), return_type=words)
    def emit(_context: object, value: Lowered) -> Lowered:
        return private_jax.array_of(private_jax.words_of(value), words)

    return emit(fragment)


def load_bits(ref: Ref, index: jax.Array, count: int = 1) -> jax.Array:
    """Elements of a global ref, taken as flat. Nothing waits for them until they are used. The L2 fetches ahead.

    The load is not `.nc`, since under PDL the last kernel may still be writing the array when this one starts.
    """
    size = ref.dtype.itemsize
    code = f"""
    .reg .b64 address; cvta.to.global.u64 address, $ref; mad.wide.u32 address, $index, {size}, address;
    ld.global.L2::256B.u{8 * size * count} $result, [address];"""
    return scalar(code, ref=ref, index=index)


def as_f32(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    """The value of what `load_bits` gave."""
    widen = f".reg .b16 narrow; cvt.u16.u32 narrow, $bits; cvt.f32.{NAMES.get(dtype)} $result, narrow;"
    widen = "cvt.rn.f32.s8 $result, $bits;" if dtype == np.int8 else widen
    return scalar("mov.b32 $result, $bits;" if dtype == F32 else widen, F32, bits=bits)


def shared_address(smem: Ref, transforms: tuple[plgpu.Transform, ...] = ()) -> jax.Array:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms),), return_type=_type((), I32))
    def emit(_context: object, memory: Lowered) -> Lowered:
        return private_jax.array_of([private_jax.address_of(memory, bits=32)], _type((), I32))

    return emit(smem)


def _type(shape: tuple[int, ...], dtype: np.dtype, run: int = 1) -> plgpu.ShapeDtypeStruct:
    layout = plgpu.Layout.WG_STRIDED(shape, vec_size=run) if shape else plgpu.Layout.WG_SPLAT(())
    return plgpu.ShapeDtypeStruct(shape, dtype, layout)


def as_fragment(vector: jax.Array) -> jax.Array:
    """A constant would otherwise stay a single register."""
    return plgpu.layout_cast(vector, _type(vector.shape, vector.dtype).layout)


def _keys(name: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{name}[{index}]" for index in range(math.prod(shape) // THREADS)] if shape else [name]


def _rearranged(
    sources: Sequence[jax.Array], indices: Sequence[int], result: plgpu.ShapeDtypeStruct, layout: PyTree = None
) -> jax.Array:
    layouts = tuple(layout or _type(each.shape, each.dtype).layout for each in sources)

    @plgpu.inline_mgpu(arg_types=layouts, return_type=result)
    def emit(_context: object, *values: Lowered) -> Lowered:
        registers = [register for value in values for register in private_jax.registers_of(value)]
        return private_jax.array_of([registers[index] for index in indices], result)

    return emit(*sources)
