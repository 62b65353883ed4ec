"""What a kernel needs to know of the device that it will run on."""

import dataclasses
import math

import jax

from jaxq.formats.typing import PyTree
from jaxq.runtime.cards import generation_of

FP8_CARDS, HOPPER, BLACKWELL = (8, 9), (9, 0), (10, 0)
_USUAL_SM_COUNT = 132


@dataclasses.dataclass(frozen=True)
class Device:
    """`capability` is NVIDIA's compute capability, or None for any other maker's device."""

    name: str
    capability: tuple[int, ...] | None = None
    sm_count: int = 2  # The interpreter's: enough to share out tiles.
    is_present: bool = True  # Or else it is compiled for ahead of time.

    @property
    def interprets(self) -> bool:
        return self.name == "cpu"

    @property
    def runs_mosaic_ptx(self) -> bool:
        """Or interprets what stands in for it."""
        return self.interprets or jax.__version_info__ >= (0, 11)

    def cannot_run_mosaic(self) -> str | None:
        if not self.interprets:
            return None if self.capability == HOPPER else f"needs a Hopper GPU, not {self.name}"
        if math.prod(jax.sharding.get_abstract_mesh().axis_sizes) > 1:
            return "cannot be interpreted on several CPU devices at once"
        return None

    def cannot_run_mosaic_simt(self) -> str | None:
        """Kernels that use neither TMA nor `wgmma`."""
        if self.interprets:
            return None
        if self.capability is None or self.capability < FP8_CARDS:
            return _needs_fp8(self.name)
        if not HOPPER <= self.capability < (11, 0):  # On Ada, Mosaic asks ptxas for sm_89a, which does not exist.
            return f"cannot compile for {self.name}"
        if self.capability != HOPPER and not self.is_present:
            return "compiles ahead of time only for Hopper"
        return None if self.runs_mosaic_ptx else "needs jax 0.11"

    @property
    def has_block_scaling(self) -> bool:
        return self.capability is not None and self.capability >= BLACKWELL

    def cannot_run_scaled_dot(self) -> str | None:
        return None if self.interprets or self.has_block_scaling else f"needs a Blackwell GPU, not {self.name}"

    def cannot_run_triton(self) -> str | None:
        if not self.interprets and (self.capability is None or self.capability < FP8_CARDS):
            return _needs_fp8(self.name)
        return None


CPU = Device("cpu")


def _needs_fp8(name: str) -> str:
    return f"needs an NVIDIA GPU with FP8 (compute capability 8.9 or later), not {name}"


def home_of(*arrays: PyTree) -> jax.Device:
    """The JAX device to which these arrays are committed, else the default one."""
    concrete = [a for a in jax.tree.leaves(arrays) if isinstance(a, jax.Array) and not isinstance(a, jax.core.Tracer)]
    device = next((next(iter(a.devices())) for a in concrete if a.committed), jax.default_device.value)
    return jax.local_devices(backend=device)[0] if device is None or isinstance(device, str) else device


def device_for(*arrays: PyTree) -> Device:
    """The device on which an op on these arrays runs, or for which it is being compiled ahead of time."""
    device = home_of(*arrays)
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    if abstract is not None and abstract.device_kind != device.device_kind:
        if (generation := generation_of(abstract.device_kind)) is None:
            return Device(abstract.device_kind)
        return Device(abstract.device_kind, generation.capability, abstract.num_cores or _USUAL_SM_COUNT, False)
    if not device.device_kind.startswith("NVIDIA"):
        return Device(device.device_kind)
    return Device(device.device_kind, tuple(map(int, device.compute_capability.split("."))), device.core_count)
