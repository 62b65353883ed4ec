"""A program compiled for one device and one set of shapes: recorded launches where they can be had, else DLPack."""

import math
import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import torch
from torch import Tensor

from torch_bridge.runtime.buckets import Shape
from torch_bridge.runtime.devices import jax_device
from torch_bridge.runtime.dtypes import to_jax_dtype, to_torch_dtype
from torch_bridge.runtime.program import Aval, Program
from torch_bridge.runtime.recording.steps import Unrecordable
from torch_bridge.runtime.transfer import as_bytes, to_jax, to_torch

if TYPE_CHECKING:
    from torch_bridge.runtime.recording.replay import Recording

_warned: weakref.WeakSet[Program] = weakref.WeakSet()


class SlowPathWarning(UserWarning):
    """A call on CUDA goes through DLPack, which synchronizes and cannot be captured in a CUDA graph."""


class Executable:
    def __init__(self, program: Program, samples: Sequence[Tensor], shapes: Sequence[Shape]) -> None:
        """`samples` are inputs as `__call__` takes them, on which a recording is checked."""
        self._program, self._device = program, samples[0].device
        self._jax_device = jax_device(self._device)
        self._inputs = [Aval(shape, to_jax_dtype(t.dtype)) for t, shape in zip(samples, shapes, strict=True)]
        self._recording: Recording | None = None
        self._compiled: jax.stages.Compiled | None = None
        # A function of its own, so that what JAX caches for it goes when this does.
        function = jax.jit(lambda *arrays: program(*arrays), keep_unused=True)
        with jax.default_device(self._jax_device), self._program.precision(self._inputs):
            outputs, self.structure = jax.tree.flatten(function.eval_shape(*self._inputs))
            self.output_shapes = [each.shape for each in outputs]
            self._outputs = [(each.shape, each.size, to_torch_dtype(each.dtype)) for each in outputs]
            if outputs and not any(each.size for each in outputs):
                return
            if self._device.type == "cuda":
                self._refuse_capture("has not yet run on tensors of these shapes; call it once before the capture")
                self._record(function, samples)
            if self._recording is None:
                sharding = jax.sharding.SingleDeviceSharding(self._jax_device)
                self._compiled = function.lower(*(each.update(sharding=sharding) for each in self._inputs)).compile()

    def __call__(self, inputs: Sequence[Tensor], output_shapes: Sequence[Shape]) -> list[Tensor]:
        """Inputs are plain, and are padded with zeros if they are short. Outputs are cut short to their shapes."""
        device = self._device
        outputs = [
            torch.empty(wanted, dtype=dtype, device=device)
            if math.prod(wanted) == size
            else torch.empty(shape, dtype=dtype, device=device).resize_(wanted)  # It keeps the larger storage.
            for (shape, size, dtype), wanted in zip(self._outputs, output_shapes, strict=True)
        ]
        if self._recording is not None:
            self._recording.launch(inputs, outputs)
        elif self._compiled is not None:
            self._run_through_dlpack(self._compiled, inputs, outputs)
        return outputs

    def _record(self, function: jax.stages.Wrapped, samples: Sequence[Tensor]) -> None:
        try:
            from torch_bridge.runtime.recording.recorder import (
                record,  # A torch for the CPU comes without CUDA's bindings.
            )

            self._recording = record(function, self._inputs, samples)
        except (Unrecordable, ImportError) as error:
            self._objection = f"cannot be recorded ({error})"
            if self._program not in _warned:
                _warned.add(self._program)
                warnings.warn(
                    f"{self._program} {self._objection}, so it goes through DLPack", SlowPathWarning, stacklevel=1
                )

    def _run_through_dlpack(
        self, compiled: jax.stages.Compiled, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        if self._device.type == "cuda":
            self._refuse_capture(self._objection)
        with jax.default_device(self._jax_device), self._program.precision(self._inputs):
            arrays = [
                to_jax(_padded(t, each.size).view(each.shape)) for t, each in zip(inputs, self._inputs, strict=True)
            ]
            results = jax.block_until_ready(compiled(*arrays))  # From here on, the inputs may be overwritten.
        for output, result in zip(outputs, jax.tree.leaves(results), strict=True):
            output.view(-1).copy_(to_torch(result).reshape(-1)[: output.numel()])
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # JAX reuses the results' memory at once.

    def _refuse_capture(self, reason: str) -> None:
        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(f"a CUDA graph cannot capture {self._program}, which {reason}")


def _padded(t: Tensor, size: int) -> Tensor:
    missing = (size - t.numel()) * t.itemsize
    return torch.constant_pad_nd(as_bytes(t), (0, missing)).view(t.dtype) if missing else t.detach()
