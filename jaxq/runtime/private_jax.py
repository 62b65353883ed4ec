"""Every use of a private name of JAX or jaxlib, and so of MLIR. Mosaic GPU is imported only where it is used."""

import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
from jax._src import config, core, sharding_impls, xla_bridge
from jax._src.lib import _jax, xla_client
from jax.interpreters.mlir import LoweringRuleContext
from jax.sharding import AbstractMesh
from jaxlib.mlir import ir

if TYPE_CHECKING:
    from jax.experimental.pallas import mosaic_gpu as plgpu

Register: TypeAlias = ir.Value
Lowered: TypeAlias = Any  # What `plgpu.inline_mgpu` makes of an argument: a FragmentedArray, or a memref.

_CONSTRAINTS = {"i32": "r", "f32": "f", "i64": "l"}


def unchecked_varying_axes() -> AbstractContextManager[None]:
    """Suspends `shard_map`'s `check_vma`, as JAX's own `plgpu.kernel` does."""
    return config._check_vma(False)


def is_partitioned(context: LoweringRuleContext) -> bool:
    """Whether XLA's partitioner will split what a lowering rule emits between several devices."""
    axes = context.module_context.axis_context
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        return any(size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    return isinstance(axes, sharding_impls.ShardingContext) and axes.num_devices > 1


def on_mesh(context: LoweringRuleContext, mesh: AbstractMesh) -> LoweringRuleContext | None:
    """What `custom_partitioning` needs to be lowered, or None where it cannot be: no export can hold its callback.

    Its devices only stand for places in the mesh, so any will do.
    """
    module, axes = context.module_context, context.module_context.axis_context
    devices = tuple((module.backend or jax).devices()[: mesh.size])
    is_spanned = isinstance(axes, sharding_impls.ShardingContext) and axes.num_devices == len(devices) == mesh.size
    if module.lowering_parameters.for_export or not is_spanned:
        return None
    return context.replace(
        module_context=module.replace(axis_context=sharding_impls.ShardingContext(mesh.size, devices, mesh))
    )


def has_started() -> bool:
    """Whether JAX has a back end, and so threads, in this process."""
    return xla_bridge._default_backend is not None  # `backends_are_initialized` takes a lock, which a fork may inherit.


def is_tracing() -> bool:
    return not core.trace_ctx.is_top_level()


def vmapped_mesh_axes() -> frozenset[Hashable]:
    """The Explicit axes over which an enclosing `vmap`'s batch is split. `shard_map` cannot take them."""
    return core.get_axis_env().explicit_mesh_axis_names


def new_cuda_client(device_index: int) -> xla_client.Client:
    """A PJRT client with streams of its own, which gives memory back to the driver as soon as it is done with it."""
    return xla_client.make_c_api_client(
        "cuda", {"allocator": "platform", "preallocate": False, "visible_devices": [device_index]}, None
    )


def from_dlpack(capsule: object, device: jax.Device) -> jax.Array:
    """Memory that is ready to read, for a device of any client. `jax.dlpack` knows only the default ones."""
    return _jax.dlpack_managed_tensor_to_buffer(capsule, device, None)


def mosaic_interpreter() -> object:
    """The `interpret` argument of a Mosaic GPU kernel; public as `plgpu.InterpretGPUParams` from jax 0.11."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams()


def cudnn_attention() -> ModuleType:
    """For the benchmarks: `jax.nn` does not offer cuDNN's FP8."""
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo


def address_of(memref: Lowered, *, bits: int) -> Register:
    from jax.experimental.mosaic import gpu as mgpu
    from jaxlib.mlir.dialects import llvm

    return llvm.ptrtoint(ir.IntegerType.get_signless(bits), mgpu.utils.memref_ptr(memref))


def registers_of(value: Lowered) -> list[Register]:
    """A thread's values of an array, in order; or a ref's address."""
    from jaxlib.mlir.dialects import vector

    if isinstance(value, ir.Value):
        return [address_of(value, bits=64) if isinstance(value.type, ir.MemRefType) else value]
    if math.prod(value.shape) == 1:
        return list(value.registers.flat)
    return [vector.extract(run, [], [index]) for run in value.registers.flat for index in range(run.type.shape[0])]


def words_of(array: Lowered) -> list[Register]:
    """As int32. A run that is shorter than that is padded with zeros."""
    from jaxlib.mlir.dialects import llvm

    word, bits = ir.IntegerType.get_signless(32), array.mlir_dtype.width
    if bits == word.width:
        return [llvm.bitcast(word, each) for each in registers_of(array)]
    runs = [llvm.bitcast(ir.IntegerType.get_signless(bits * run.type.shape[0]), run) for run in array.registers.flat]
    return [run if run.type == word else llvm.zext(word, run) for run in runs]


def array_of(registers: Sequence[Register], like: "plgpu.ShapeDtypeStruct") -> Lowered:
    """The inverse of `registers_of`."""
    from jax.experimental.mosaic import gpu as mgpu
    from jaxlib.mlir.dialects import vector

    is_signed = True if np.issubdtype(like.dtype, np.integer) else None
    if not like.shape:
        return mgpu.FragmentedArray.splat(registers[0], (), is_signed=is_signed)
    layout = like.layout.to_mgpu()
    runs = np.empty(layout.registers_shape(like.shape), object)
    length = len(registers) // runs.size
    kind = ir.VectorType.get((length,), registers[0].type)
    runs.flat[:] = [vector.from_elements(kind, registers[i : i + length]) for i in range(0, len(registers), length)]
    return mgpu.FragmentedArray(_registers=runs, _layout=layout, _is_signed=is_signed)


def inline_ptx(code: str, outputs: Mapping[str, np.dtype], inputs: Mapping[str, Register]) -> dict[str, Register]:
    """`$0`, `$1` and so on are the outputs and then the inputs. An input with an output's name is updated in place."""
    from jax.experimental.mosaic import gpu as mgpu
    from jaxlib.mlir.dialects import llvm

    names, types = list(outputs), list(map(mgpu.utils.dtype_to_ir_type, outputs.values()))
    constraints = [f"={_CONSTRAINTS[str(each)]}" for each in types] + [
        str(names.index(name)) if name in outputs else _CONSTRAINTS[str(each.type)] for name, each in inputs.items()
    ]
    kind = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), ir.Type.parse("!llvm.void"))
    result: Any = llvm.inline_asm(
        kind, list(inputs.values()), code, ",".join([*constraints, "~{memory}"]), has_side_effects=True
    )
    if len(types) < 2:
        return dict.fromkeys(names, result)
    return {name: llvm.extractvalue(types[index], result, [index]) for index, name in enumerate(names)}
