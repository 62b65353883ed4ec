"""A program compiled for one device and one set of shapes: recorded launches where they can be had, else DLPack."""

import functools
import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

import jax
import torch
from torch import Tensor

from torch_bridge.runtime import private
from torch_bridge.runtime.buckets import Shape
from torch_bridge.runtime.compilation import Compilation, settings
from torch_bridge.runtime.devices import jax_device
from torch_bridge.runtime.dtypes import to_jax_dtype, to_torch_dtype
from torch_bridge.runtime.program import Aval, Program
from torch_bridge.runtime.recording.steps import Unrecordable
from torch_bridge.runtime.transfer import as_bytes, to_jax, to_torch

if TYPE_CHECKING:
    from torch_bridge.runtime.recording.replay import Recording

# From the inputs' addresses to the output; or to None, with nothing done, in a thread that is on another device.
DirectCall = Callable[[list[int]], Tensor | None]

_warned: weakref.WeakSet[Program] = weakref.WeakSet()


class SlowPathWarning(UserWarning):
    """Warns that a function's launches on CUDA cannot be recorded, so that each call goes through DLPack.

    That synchronizes, and cannot be captured in a CUDA graph.
    """


class Executable:
    """`load` makes it ready to call. `prepare` is the slow part of that, which any thread may do beforehand."""

    def __init__(self, program: Program, samples: Sequence[Tensor], shapes: Sequence[Shape]) -> None:
        self._program, self._device, self._dtypes = program, samples[0].device, [t.dtype for t in samples]
        self._jax_device = jax_device(self._device)
        self._inputs = [Aval(shape, to_jax_dtype(t.dtype)) for t, shape in zip(samples, shapes, strict=True)]
        self._recording: Recording | None = None
        self._compiled: jax.stages.Compiled | None = None
        self._objection: str | None = None
        self._compilation = Compilation(program, self._inputs, self._jax_device, self._device_to_record_on())
        self.structure, outputs = self._compilation.structure, self._compilation.outputs
        self.output_shapes = [each.shape for each in outputs]
        self._outputs = [(each.shape, each.size, to_torch_dtype(each.dtype)) for each in outputs]

    def prepare(self) -> None:
        self._compilation.prepare()

    def load(self, samples: Sequence[Tensor]) -> Self:
        """`samples` are inputs as `__call__` takes them, on which a recording is checked."""
        if not self._compilation.is_empty:
            if self._device.type == "cuda" and self._objection is None:
                self._record(samples)
            if self._recording is None:
                self._compiled = self._compilation.compile()
        del self._compilation  # The lowered program is large.
        return self

    def __call__(self, inputs: Sequence[Tensor], output_shapes: Sequence[Shape]) -> list[Tensor]:
        """Only the bytes of the plain inputs count, with zeros if they are short. Outputs are cut to their shapes."""
        outputs = [
            self._empty(wanted, dtype)
            if wanted == shape or math.prod(wanted) == size
            else self._empty(shape, dtype).resize_(wanted)  # It keeps the larger storage.
            for (shape, size, dtype), wanted in zip(self._outputs, output_shapes, strict=True)
        ]
        if self._recording is not None:
            self._recording.launch(inputs, outputs, self._program.mixes_rows)
        elif self._compiled is not None:
            self._run_through_dlpack(self._compiled, inputs, outputs)
        return outputs

    def direct_call(
        self, inputs: Sequence[Tensor], extents: Sequence[Tensor], output_shape: Shape
    ) -> DirectCall | None:
        """For inputs of these sizes, if they need no padding, and there is a recording with one output."""
        recording, last = self._recording, [t.data_ptr() for t in extents]
        if recording is None or [t.numel() for t in (*inputs, *extents)] != [a.size for a in self._inputs]:
            return None
        [(_, size, dtype)], strides = self._outputs, _strides(output_shape)

        def call(addresses: list[int]) -> Tensor | None:
            if not recording.is_current():
                return None
            output = private.empty_on_current_gpu(output_shape, strides, dtype)
            recording.launch_at([*addresses, *last, output.data_ptr()])
            return output

        return call if size == math.prod(output_shape) else None

    def _empty(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        if self._recording is not None and private.current_device() == self._device.index:
            return private.empty_on_current_gpu(shape, _strides(shape), dtype)
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _device_to_record_on(self) -> jax.Device | None:
        if self._device.type != "cuda" or self._is_capturing():
            return None
        try:
            from torch_bridge.runtime.recording import recorder

            return recorder.own_device(self._device)
        except (ImportError, RuntimeError) as error:  # A torch for the CPU comes without CUDA's bindings.
            self._give_up_recording(error)
            return None

    def _record(self, samples: Sequence[Tensor]) -> None:
        from torch_bridge.runtime.recording import recorder

        self._refuse_capture("has not yet run on tensors of these shapes; call it once before the capture")
        try:
            with settings(self._program, self._inputs, self._jax_device):
                checked = 1 if self._program.leaves_unwritten else None
                self._recording = recorder.record(self._compilation.compile, self._inputs, samples, checked)
        except Unrecordable as error:
            self._give_up_recording(error)
            self._compilation = Compilation(self._program, self._inputs, self._jax_device, None)

    def _give_up_recording(self, error: Exception) -> None:
        self._objection = f"cannot be recorded ({error})"
        if self._program not in _warned:
            _warned.add(self._program)
            message = f"{self._program} {self._objection}, so it goes through DLPack"
            warnings.warn(message, SlowPathWarning, stacklevel=1)

    def _run_through_dlpack(
        self, compiled: jax.stages.Compiled, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        if self._objection is not None:
            self._refuse_capture(self._objection)
        with settings(self._program, self._inputs, self._jax_device):
            arrays = [
                to_jax(_padded(t, each.size).view(dtype).view(each.shape))
                for t, dtype, each in zip(inputs, self._dtypes, self._inputs, strict=True)
            ]
            results = jax.block_until_ready(compiled(*arrays))  # From here on, the inputs may be overwritten.
        for output, result in zip(outputs, jax.tree.leaves(results), strict=True):
            output.view(-1).copy_(to_torch(result).reshape(-1)[: output.numel()])
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # JAX reuses the results' memory at once.

    def _refuse_capture(self, reason: str) -> None:
        if self._is_capturing():
            raise RuntimeError(f"a CUDA graph cannot capture {self._program}, which {reason}")

    def _is_capturing(self) -> bool:
        with torch.cuda.device(self._device):
            return torch.cuda.is_current_stream_capturing()


@functools.lru_cache(4096)
def _strides(shape: Shape) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _padded(t: Tensor, size: int) -> Tensor:
    missing = (size - t.numel()) * t.itemsize
    return torch.constant_pad_nd(as_bytes(t), (0, missing)) if missing else t.detach()
