"""PTX inside a Mosaic GPU kernel, for what Pallas cannot say about single threads.

A scalar is one register, which may differ from thread to thread. An array is a bag of registers, whose order only the
code gives meaning to.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from jaxq.formats.dtypes import BF16, E4M3, E5M2, F16, F32

I32 = np.dtype(np.int32)
THREADS, WARP = 128, 32
FIRST_BARRIER = 9  # Of those that are free. Mosaic has one for the block, and one for each warpgroup.
NAMES = {E4M3: "e4m3", E5M2: "e5m2", BF16: "bf16", F16: "f16", F32: "f32", I32: "s32"}
_CONSTRAINTS = {"i32": "r", "f32": "f", "i64": "l"}


def layout_of(shape: tuple[int, ...]) -> Any:
    return plgpu.Layout.WG_STRIDED(shape, vec_size=1) if shape else plgpu.Layout.WG_SPLAT(())


def run(code: str, results: Mapping[str, Any], **arguments: Any) -> list[jax.Array]:
    """Runs code in which `$name` is a scalar or a global ref's address, and `$name[i]` is a register of an array.

    `results` holds a shape and a dtype for each name that the code writes. A name in both is updated in place.
    """
    types = [plgpu.ShapeDtypeStruct(each.shape, each.dtype, layout_of(each.shape)) for each in results.values()]
    kinds = [layout_of(each.shape) if isinstance(each, jax.Array) else plgpu.RefType() for each in arguments.values()]

    @plgpu.inline_mgpu(arg_types=tuple(kinds), return_type=types)
    def emit(_context: Any, *values: Any) -> list[Any]:
        inputs = {
            key: register
            for name, value in zip(arguments, values, strict=True)
            for key, register in _registers(name, value).items()
        }
        outputs = {
            key: mgpu.utils.dtype_to_ir_type(each.dtype)
            for name, each in results.items()
            for key in _keys(name, each.shape)
        }
        written = _inline(code, outputs, inputs)
        return [
            _array([written[key] for key in _keys(name, each.shape)], each)
            for name, each in zip(results, types, strict=True)
        ]

    return emit(*arguments.values())


def scalar(code: str, dtype: np.dtype[Any] = I32, **arguments: Any) -> jax.Array:
    """The `$result` of some code."""
    return run(code, {"result": jax.ShapeDtypeStruct((), dtype)}, **arguments)[0]


def thread_index() -> jax.Array:
    """Within the warpgroup."""
    return scalar("mov.u32 $result, %tid.x;") & (THREADS - 1)


def zeros(count: int, dtype: np.dtype[Any] = F32) -> jax.Array:
    """So many registers in each thread."""
    return plgpu.layout_cast(jnp.zeros(count * THREADS, dtype), layout_of((count * THREADS,)))


def as_accumulators(bag: jax.Array, shape: tuple[int, int]) -> list[jax.Array]:
    """The results of some `wgmma`s, one after another, as arrays that Pallas understands."""
    count = bag.size // math.prod(shape)
    types = [plgpu.ShapeDtypeStruct(shape, F32, plgpu.Layout.WGMMA)] * count

    @plgpu.inline_mgpu(arg_types=(layout_of(bag.shape),), return_type=types)
    def emit(_context: Any, value: Any) -> list[Any]:
        registers, pair = list(_registers("", value).values()), ir.VectorType.get((2,), ir.F32Type.get())
        pairs = [vector.from_elements(pair, registers[index : index + 2]) for index in range(0, len(registers), 2)]
        arrays = np.array(pairs, object).reshape(count, *mgpu.WGMMA_LAYOUT.registers_shape(shape))
        return [mgpu.FragmentedArray(_registers=each, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None) for each in arrays]

    return emit(bag)


def vector_of(registers: Iterable[str]) -> str:
    return "{" + ", ".join(registers) + "}"


def load_bits(ref: Any, index: jax.Array, count: int = 1) -> jax.Array:
    """Elements of a global ref, taken as flat. Nothing waits for them until they are used. The L2 fetches ahead."""
    size = ref.dtype.itemsize
    code = f"""
    .reg .b64 address; cvta.to.global.u64 address, $ref; mad.wide.u32 address, $index, {size}, address;
    ld.global.nc.L2::256B.u{8 * size * count} $result, [address];"""
    return scalar(code, ref=ref, index=index)


def load_f32(ref: Any, index: jax.Array) -> jax.Array:
    widen = f".reg .b16 narrow; cvt.u16.u32 narrow, $bits; cvt.f32.{NAMES.get(ref.dtype)} $result, narrow;"
    widen = "cvt.rn.f32.s8 $result, $bits;" if ref.dtype == np.int8 else widen
    return scalar("mov.b32 $result, $bits;" if ref.dtype == F32 else widen, F32, bits=load_bits(ref, index))


def descriptor(name: str, address: str, offset: int) -> str:
    """Code that describes to `wgmma` consecutive rows of 128 bytes, swizzled."""
    return (
        f"{{ .reg .b32 low; bfe.u32 low, {address}, 4, 14; add.u32 low, low, {offset >> 4}; "
        f"mov.b64 {name}, {{low, {1 << 30 | 1024 >> 4}}}; }}"
    )


def shared_address(ref: Any, transforms: tuple[Any, ...]) -> jax.Array:
    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(transforms),), return_type=plgpu.ShapeDtypeStruct((), I32, layout_of(()))
    )
    def emit(_context: Any, memory: Any) -> Any:
        address = llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(memory))
        return mgpu.FragmentedArray.splat(address, (), is_signed=True)

    return emit(ref)


def _keys(name: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{name}[{index}]" for index in range(np.prod(shape) // THREADS)] if shape else [name]


def _registers(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, mgpu.FragmentedArray):
        is_ref = isinstance(value.type, ir.MemRefType)
        return {name: llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(value)) if is_ref else value}
    registers = [vector.extract(each, [], [0]) if value.shape else each for each in value.registers.flat]
    return dict(zip(_keys(name, value.shape), registers, strict=True))


def _array(registers: list[Any], like: Any) -> Any:
    is_signed = None if like.dtype == F32 else True
    if not like.shape:
        return mgpu.FragmentedArray.splat(registers[0], (), is_signed=is_signed)
    vectors = np.array([vector.broadcast(ir.VectorType.get((1,), each.type), each) for each in registers], object)
    return mgpu.FragmentedArray(_registers=vectors, _layout=like.layout.to_mgpu(), _is_signed=is_signed)


def _inline(code: str, outputs: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    keys = [*outputs, *inputs]
    constraints = [f"={_CONSTRAINTS[str(each)]}" for each in outputs.values()] + [
        str(keys.index(key)) if key in outputs else _CONSTRAINTS[str(each.type)] for key, each in inputs.items()
    ]
    types = list(outputs.values())
    result_type = (
        llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), ir.Type.parse("!llvm.void"))
    )
    result: Any = llvm.inline_asm(
        result_type,
        list(inputs.values()),
        "{\n" + re.sub(r"\$(\w+(?:\[\d+\])?)", lambda name: f"${keys.index(name[1])}", code) + "\n}",
        ",".join([*constraints, "~{memory}"]),
        has_side_effects=True,
    )
    if len(types) < 2:
        return dict.fromkeys(outputs, result)
    return {key: llvm.extractvalue(each, result, [index]) for index, (key, each) in enumerate(outputs.items())}
