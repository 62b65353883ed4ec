"""Every use of a private JAX name."""

from contextlib import AbstractContextManager
from typing import Any

from jax._src import config


def unchecked_varying_axes() -> AbstractContextManager[None]:
    """Suspends `shard_map`'s `check_vma`, as JAX's own `plgpu.kernel` does."""
    return config._check_vma(False)


def mosaic_interpreter() -> Any:
    """The `interpret` argument of a Mosaic GPU kernel; public as `plgpu.InterpretGPUParams` from jax 0.11."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams()
