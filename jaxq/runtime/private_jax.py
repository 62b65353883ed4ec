"""Every use of a private JAX name."""

from contextlib import AbstractContextManager
from typing import Any

from jax._src import config, core, sharding_impls
from jax._src.lib import xla_client


def unchecked_varying_axes() -> AbstractContextManager[None]:
    """Suspends `shard_map`'s `check_vma`, as JAX's own `plgpu.kernel` does."""
    return config._check_vma(False)


def is_partitioned(context: Any) -> bool:
    """Whether XLA's partitioner will split what a lowering rule emits between several devices."""
    axes = context.module_context.axis_context
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        return any(size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices > 1


def vmapped_mesh_axes() -> frozenset[Any]:
    """The Explicit axes over which an enclosing `vmap`'s batch is split. `shard_map` cannot take them."""
    return core.get_axis_env().explicit_mesh_axis_names


def mosaic_interpreter() -> Any:
    """The `interpret` argument of a Mosaic GPU kernel; public as `plgpu.InterpretGPUParams` from jax 0.11."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams()


def new_cuda_client(device_index: int) -> xla_client.Client:
    """A PJRT client with streams of its own, which gives memory back to the driver as soon as it is done with it."""
    return xla_client.make_c_api_client(
        "cuda", {"allocator": "platform", "preallocate": False, "visible_devices": [device_index]}, None
    )
