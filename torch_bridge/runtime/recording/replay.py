"""Launches recorded steps on torch's current stream."""

import threading
from collections.abc import Sequence

import jax
import torch
from cuda.bindings import driver
from torch import Tensor

from jaxq.runtime.padding import WITHIN_EXTENT
from torch_bridge.runtime import private
from torch_bridge.runtime.recording.graph import Step, check
from torch_bridge.runtime.recording.steps import Buffer, find_slots

# A CUDA graph refers to kernels and constants without owning them, and does not tell when it is destroyed.
_captured: set["Recording"] = set()


class Recording:
    def __init__(
        self,
        steps: Sequence[Step],
        buffers: Sequence[Buffer],
        executable: jax.stages.Compiled,
        context: driver.CUcontext,
        device: torch.device,
    ) -> None:
        """`buffers` are the inputs, the outputs and the temporary, where they lay while the steps were recorded."""
        self._steps = [(step.words, find_slots(step.words, buffers), step.launch) for step in steps]
        uses_temporary = any(slot.buffer == len(buffers) - 1 for _, slots, _ in self._steps for slot in slots)
        self._temporary_size = buffers[-1].size if uses_temporary else 0
        unbounded = [step for step in steps if WITHIN_EXTENT not in step.name]
        self._read_whole = {slot.buffer for step in unbounded for slot in find_slots(step.words, buffers)}
        self._sizes = [buffer.size for buffer in buffers]
        self._executable = executable  # It owns the kernels and the constants.
        self._context, self._context_address, self._device = context, int(context), device
        self._lock = threading.Lock()

    def launch(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], needs_zeros: bool = True) -> None:
        """An input that is shorter than it was in the recording is copied, and padded with zeros.

        Unless the program `needs_zeros`, it stays where it is if no step reads beyond it, or memory follows it.
        """
        driver.cuCtxPushCurrent(self._context)  # The thread may have another device's, or none yet.
        try:
            tensors = [self._whole(index, t, needs_zeros) for index, t in enumerate(inputs)]
            self.launch_at([t.data_ptr() for t in (*tensors, *outputs)])
        finally:
            driver.cuCtxPopCurrent()

    def is_current(self) -> bool:
        """Whether this thread is on the recording's device already, for the driver and for torch.

        They can differ: torch leaves a context current rather than make one for a device that has none.
        """
        has_context = int(driver.cuCtxGetCurrent()[1]) == self._context_address
        return has_context and private.current_device() == self._device.index

    def launch_at(self, addresses: list[int]) -> None:
        """Those of whole inputs, and of the outputs. The recording's context must be current."""
        stream = private.current_stream(self._device.index)
        if stream and driver.cuStreamIsCapturing(stream)[1]:
            _captured.add(self)
        if self._temporary_size:
            addresses = [*addresses, (_temporary := self._scratch(self._temporary_size)).data_ptr()]
        with self._lock:  # The driver copies a step's words as it launches it.
            for words, slots, launch in self._steps:
                for word, buffer, offset in slots:
                    words[word] = addresses[buffer] + offset
                if (result := launch(stream))[0]:
                    check(result)

    def _whole(self, index: int, t: Tensor, needs_zeros: bool) -> Tensor:
        if t.nbytes == (size := self._sizes[index]):
            return t
        can_stay = not needs_zeros and (index not in self._read_whole or _can_read(t, size))
        return t if can_stay else self._padded(t, size)

    def _padded(self, t: Tensor, size: int) -> Tensor:
        padded, stream = self._scratch(size), private.current_stream(self._device.index)
        check(driver.cuMemcpyDtoDAsync(padded.data_ptr(), t.data_ptr(), t.nbytes, stream))
        check(driver.cuMemsetD8Async(padded.data_ptr() + t.nbytes, 0, size - t.nbytes, stream))
        return padded

    def _scratch(self, size: int) -> Tensor:
        """It may be dropped as soon as the steps are launched: torch reuses it only for later work on this stream."""
        return torch.empty(size, dtype=torch.uint8, device=self._device)


def _can_read(t: Tensor, size: int) -> bool:
    """So many bytes from its start. torch cuts tensors from larger allocations, which last as long as any of them."""
    status, start, length = driver.cuMemGetAddressRange(t.data_ptr() + t.nbytes - 1)
    return not status and t.data_ptr() + size <= int(start) + length
