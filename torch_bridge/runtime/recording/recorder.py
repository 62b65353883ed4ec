"""Captures an executable's launches, and checks a replay against a real run.

It all happens on a JAX client of our own. A capture swallows whatever is launched on its stream, and no other thread's
JAX work can reach this one.
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
import torch
from cuda.bindings import driver
from torch import Tensor

from jaxq.runtime import private_jax
from torch_bridge.runtime.dtypes import to_torch_dtype
from torch_bridge.runtime.loans import lend
from torch_bridge.runtime.program import Aval
from torch_bridge.runtime.recording import marker
from torch_bridge.runtime.recording.graph import Step, check, read_steps
from torch_bridge.runtime.recording.replay import Recording
from torch_bridge.runtime.recording.steps import Buffer, Unrecordable, check_program
from torch_bridge.runtime.transfer import as_bytes, to_torch
from torch_bridge.runtime.typing import CStruct

Compiler = Callable[[], jax.stages.Compiled]

_POISON = 0xFF  # NaN in every floating-point type.
_PAGE = 2 * 2**20  # The client rounds each allocation up to this.


_client = functools.cache(private_jax.new_cuda_client)


def own_device(device: torch.device) -> jax.Device:
    """What a program must be compiled for, to be recorded."""
    with _primary_context(device):
        return _client(device.index).local_devices()[0]


def record(
    compiler: Compiler, inputs: Sequence[Aval], samples: Sequence[Tensor], checked_rows: int | None
) -> Recording:
    """Call it from one thread at a time, and not inside a capture. It checks so many rows of each output, or all."""
    with _primary_context(samples[0].device) as context:
        try:
            # A failure may pass: torch may hold the free memory, or another thread's synchronize break the capture.
            with contextlib.suppress(RuntimeError):
                return _record(compiler, inputs, samples, checked_rows, context)
            torch.cuda.empty_cache()
            return _record(compiler, inputs, samples, checked_rows, context)
        except RuntimeError as error:  # From XLA or the driver: most often a step that a capture does not allow.
            if isinstance(error, torch.OutOfMemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                raise torch.OutOfMemoryError(str(error)) from error
            raise Unrecordable(str(error).partition("\n")[0]) from error


@contextlib.contextmanager
def _primary_context(device: torch.device) -> Iterator[driver.CUcontext]:
    context = check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(device.index))))
    check(driver.cuCtxPushCurrent(context))
    try:
        yield context
    finally:
        driver.cuCtxPopCurrent()


def _record(
    compiler: Compiler,
    inputs: Sequence[Aval],
    samples: Sequence[Tensor],
    checked_rows: int | None,
    context: driver.CUcontext,
) -> Recording:
    device = samples[0].device
    executable = compiler()
    check_program(executable.as_text() or "")
    memory: CStruct = executable.memory_analysis()
    if memory.argument_size_in_bytes > sum(each.size * each.dtype.itemsize for each in inputs):
        raise Unrecordable("JAX passes it arrays that it closes over; make them arguments")

    # Copies, since the caller's tensors may alias each other, and a replay must be seen not to read these.
    arrays = list(map(_copy, samples, inputs))
    torch.cuda.current_stream(device).synchronize()
    needed = 2 * (memory.output_size_in_bytes + memory.temp_size_in_bytes)
    if torch.cuda.mem_get_info(device)[0] < needed + _PAGE * 4 * len(inputs):
        torch.cuda.empty_cache()
    streams = []
    with marker.listening(lambda stream, _: streams.append(stream)):
        expected = jax.block_until_ready(executable(*arrays))
    if not streams:
        raise Unrecordable("it has no outputs")
    with _without_garbage_collection():
        steps, results, temporary = _capture(lambda: executable(*arrays), streams[0], memory.temp_size_in_bytes)

    buffers = [Buffer(each.unsafe_buffer_pointer(), each.nbytes) for each in (*arrays, *results)]
    recording = Recording(steps, [*buffers, temporary], executable, context, device)
    for array in arrays:
        as_bytes(to_torch(array)).fill_(_POISON)
    _verify(recording, samples, list(map(to_torch, expected)), checked_rows)
    return recording


def _copy(sample: Tensor, like: Aval) -> jax.Array:
    """Filled up with zeros, and on our own client."""
    if not like.size:
        return jax.device_put(np.zeros(like.shape, like.dtype), own_device(sample.device))
    # A spare byte, so that the end of one copy is not taken for the start of the next.
    data = sample.new_zeros(like.size * like.dtype.itemsize + 1, dtype=torch.uint8)[:-1]
    data[: sample.nbytes].copy_(as_bytes(sample))
    copy = data.view(to_torch_dtype(like.dtype)).view(like.shape)
    return private_jax.from_dlpack(torch.utils.dlpack.to_dlpack(lend(copy)), own_device(sample.device))


def _capture(
    run: Callable[[], list[jax.Array]], stream: int, temporary_size: int
) -> tuple[list[Step], list[jax.Array], Buffer]:
    """The steps of a run, of which none is executed, with its outputs and its temporary."""
    answers = []

    def finish(_: int, in_temporary: int) -> None:
        # After the marker XLA records events, which must not be captured, and frees the temporary.
        answers.extend([driver.cuStreamEndCapture(stream), driver.cuMemGetAddressRange(in_temporary)])

    check(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        with marker.listening(finish):
            results = jax.block_until_ready(run())
    finally:
        if not answers:
            driver.cuStreamEndCapture(stream)
    graph, (address, size) = map(check, answers)
    try:
        if not temporary_size <= size <= temporary_size + _PAGE:
            raise Unrecordable("its temporary buffer is not an allocation of its own")
        return read_steps(graph), results, Buffer(int(address), temporary_size)
    finally:
        driver.cuGraphDestroy(graph)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """It might free an executable or an array, and so call the driver, in the middle of a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _verify(recording: Recording, samples: Sequence[Tensor], expected: Sequence[Tensor], rows: int | None) -> None:
    outputs = [each.new_empty(each.shape) for each in expected]
    for output in outputs:
        as_bytes(output).fill_(_POISON)
    recording.launch(samples, outputs)
    pairs = zip(outputs, expected, strict=True)
    agree = [torch.equal(*(as_bytes(torch.atleast_1d(each)[:rows]) for each in pair)) for pair in pairs]
    torch.cuda.current_stream(samples[0].device).synchronize()
    if not all(agree):
        raise Unrecordable("a replay gives other bits than a real run")
