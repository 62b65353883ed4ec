"""Turns a program into what XLA runs, or finds that on disk."""

import contextlib
from collections.abc import Iterator, Sequence

import jax

from torch_bridge.runtime import disk
from torch_bridge.runtime.program import Aval, Program
from torch_bridge.runtime.recording import marker

# The second would hand the marker a slice of an input in place of an output, which nothing would then write.
_FOR_RECORDING: dict[str, str | bool] = {
    "xla_gpu_enable_command_buffer": "",
    "xla_gpu_enable_dynamic_slice_fusion": False,
}


class Compilation:
    """It is traced and lowered when it is made. The rest does not hold the GIL, and is left to `compile`.

    Attributes:
        structure: That of the result.
        outputs: Its leaves.
    """

    def __init__(
        self, program: Program, inputs: Sequence[Aval], device: jax.Device, recorded_on: jax.Device | None
    ) -> None:
        """`recorded_on` is the same GPU on the recorder's client."""
        self._program, self._inputs, self._device = program, inputs, device
        self._target, self._is_recorded = recorded_on or device, recorded_on is not None
        self._lowered: jax.stages.Lowered | None = None
        self._compiled: jax.stages.Compiled | None = None
        if self._is_recorded:
            marker.register("CUDA")  # A program from the disk calls it too.
        with settings(program, inputs, device):
            self._path = disk.path_for(program, inputs, device, is_recorded=self._is_recorded)
        self._entry = None if self._path is None else disk.read(self._path)
        if self._entry is None:
            self._lower()
        else:
            self.structure, self.outputs = self._entry.structure, self._entry.outputs

    @property
    def is_empty(self) -> bool:
        return bool(self.outputs) and not any(each.size for each in self.outputs)

    def prepare(self) -> None:
        """What another thread can do of `compile`. It must not trace, since JAX's settings belong to a thread."""
        if self._entry is not None:
            self._compiled, self._entry = self._entry.load(self._target), None
        elif self._compiled is None and self._lowered is not None:
            self._compiled = self._lowered.compile(_FOR_RECORDING if self._is_recorded else None)
            if self._path is not None:
                disk.write(self._path, self.structure, self.outputs, self._compiled)

    def compile(self) -> jax.stages.Compiled:
        self.prepare()
        if self._compiled is None:  # XLA refused the entry.
            self._lower()
            self.prepare()
        assert self._compiled is not None
        return self._compiled

    def _lower(self) -> None:
        # New functions, so that what JAX caches for them goes when this does.
        def function(*arrays: jax.Array) -> list[jax.Array]:
            leaves, self.structure = jax.tree.flatten(jax.jit(lambda *each: self._program(*each))(*arrays))
            return marker.mark(leaves) if self._is_recorded else leaves

        sharding = jax.sharding.make_single_device_sharding(self._target)
        with settings(self._program, self._inputs, self._device):
            jitted = jax.jit(function, keep_unused=True, out_shardings=sharding)
            traced = jitted.trace(*(each.update(sharding=sharding) for each in self._inputs))
            self.outputs = [Aval(each.shape, each.dtype) for each in traced.out_info]
            if not self.is_empty:
                self._lowered = traced.lower()


@contextlib.contextmanager
def settings(program: Program, inputs: Sequence[Aval], device: jax.Device) -> Iterator[None]:
    """JAX's, under which a program is traced and run."""
    with jax.default_device(device), program.precision(inputs):
        yield
