"""Reads the nodes of a captured CUDA graph as steps that can be launched on any stream."""

import ctypes
import dataclasses
import itertools
from collections.abc import Callable

from cuda.bindings import driver

from jaxq.runtime.kernel import PDL_PREFIX
from torch_bridge.runtime.recording.steps import Unrecordable, in_order
from torch_bridge.runtime.typing import CStruct

_PACKED_BUFFER, _PACKED_SIZE = 1, 2  # The tags of cuLaunchKernel's `extra`, with which cuBLAS passes its arguments.
_get_edges = getattr(driver, "cuGraphGetEdges_v2", driver.cuGraphGetEdges)  # CUDA 12's plain one refuses PDL's edges.


@dataclasses.dataclass(frozen=True)
class Step:
    """`launch(stream)` reads its pointers from `words`, a ctypes array of 8-byte integers.

    Attributes:
        name: A kernel's.
    """

    words: "ctypes.Array[ctypes.c_uint64]"
    launch: Callable[[int], tuple[driver.CUresult]]
    name: str = ""


def check(result: tuple[CStruct, ...]) -> CStruct:
    """What a driver call returned beside its status."""
    status, *values = result
    if status:
        raise RuntimeError(f"the CUDA driver reports {status.name}")
    return values[0] if len(values) == 1 else values


def read_steps(graph: driver.CUgraph) -> list[Step]:
    """They copy what they need, so the graph may be destroyed."""
    nodes, _ = check(driver.cuGraphGetNodes(graph, check(driver.cuGraphGetNodes(graph))[-1]))
    sources, targets, *_ = check(_get_edges(graph, check(_get_edges(graph))[-1]))
    steps = []
    for node in in_order(map(int, nodes), zip(map(int, sources), map(int, targets), strict=True)):
        kind = check(driver.cuGraphNodeGetType(node)).name.removeprefix("CU_GRAPH_NODE_TYPE_")
        if kind in _READERS:
            steps.append(_READERS[kind](node))
        elif kind != "EMPTY":
            raise Unrecordable(f"it has a {kind} node")
    return steps


def _read_kernel(node: int) -> Step:
    kernel = check(driver.cuGraphKernelNodeGetParams(node))
    function = driver.CUfunction(int(kernel.func))  # The binding's own object is a view that dies with `kernel`.
    config = driver.CUlaunchConfig()
    for field in ("gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes"):
        setattr(config, field, getattr(kernel, field))
    name = (driver.cuFuncGetName(function)[1] or b"").decode()
    if attributes := _read_attributes(node, uses_pdl=name.startswith(PDL_PREFIX)):
        config.attrs, config.numAttrs = attributes, len(attributes)

    is_packed = not kernel.kernelParams and kernel.extra
    arguments = [_packed_arguments(kernel.extra)] if is_packed else _separate_arguments(function, kernel.kernelParams)
    # Each argument starts a new word, so pointers are aligned.
    starts = list(itertools.accumulate((-(-len(each) // 8) for each in arguments), initial=0))
    words = (ctypes.c_uint64 * (starts[-1] + 1))()
    *addresses, end = (ctypes.addressof(words) + 8 * start for start in starts)
    for address, argument in zip(addresses, arguments, strict=True):
        ctypes.memmove(address, argument, len(argument))
    if is_packed:
        words[-1] = len(arguments[0])
        addresses = [_PACKED_BUFFER, addresses[0], _PACKED_SIZE, end]
    table = (ctypes.c_void_p * (len(addresses) + 1))(*addresses)

    def launch(stream: int) -> tuple[driver.CUresult]:
        config.hStream = stream
        address = ctypes.addressof(table)
        return driver.cuLaunchKernelEx(config, function, 0 if is_packed else address, address if is_packed else 0)

    return Step(words, launch, name)


def _separate_arguments(function: driver.CUfunction, table: int) -> list[bytes]:
    arguments: list[bytes] = []
    while True:
        answer = driver.cuFuncGetParamInfo(function, len(arguments))
        if answer[0] == driver.CUresult.CUDA_ERROR_INVALID_VALUE:  # The index is past the last parameter.
            return arguments
        _, size = check(answer)
        arguments.append(ctypes.string_at(ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))[len(arguments)], size))


def _packed_arguments(extra: int) -> bytes:
    entries = ctypes.cast(extra, ctypes.POINTER(ctypes.c_size_t))
    values = {
        entries[index]: entries[index + 1] for index in itertools.takewhile(entries.__getitem__, itertools.count(0, 2))
    }
    return ctypes.string_at(values[_PACKED_BUFFER], ctypes.c_size_t.from_address(values[_PACKED_SIZE]).value)


def _read_attributes(node: int, *, uses_pdl: bool) -> list[driver.CUlaunchAttribute]:
    """Those that change what a kernel computes, and PDL, which a graph does not keep for its first kernel."""
    cluster, cooperative, early = (driver.CUlaunchAttribute() for _ in range(3))
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cooperative.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    sizes, together = (
        check(driver.cuGraphKernelNodeGetAttribute(node, driver.CUkernelNodeAttrID(int(each.id))))
        for each in (cluster, cooperative)
    )
    for axis in "xyz":
        setattr(cluster.value.clusterDim, axis, getattr(sizes.clusterDim, axis))
    cooperative.value.cooperative, early.value.programmaticStreamSerializationAllowed = together.cooperative, 1
    are_set = sizes.clusterDim.x, together.cooperative, uses_pdl
    return list(itertools.compress((cluster, cooperative, early), are_set))


def _read_copy(node: int) -> Step:
    copy = check(driver.cuGraphMemcpyNodeGetParams(node))
    if {copy.srcMemoryType, copy.dstMemoryType} != {driver.CUmemorytype.CU_MEMORYTYPE_DEVICE} or max(
        copy.Height, copy.Depth
    ) > 1:
        raise Unrecordable("it has a copy that is not one run of device memory")
    words = (ctypes.c_uint64 * 2)(int(copy.dstDevice) + copy.dstXInBytes, int(copy.srcDevice) + copy.srcXInBytes)
    size = copy.WidthInBytes
    return Step(words, lambda stream: driver.cuMemcpyDtoDAsync(words[0], words[1], size, stream))


def _read_fill(node: int) -> Step:
    fill = check(driver.cuGraphMemsetNodeGetParams(node))
    if fill.height > 1:
        raise Unrecordable("it has a memset that is not one run of memory")
    memset = getattr(driver, f"cuMemsetD{8 * fill.elementSize}Async")
    words, value, count = (ctypes.c_uint64 * 1)(int(fill.dst)), fill.value, fill.width
    return Step(words, lambda stream: memset(words[0], value, count, stream))


_READERS = {"KERNEL": _read_kernel, "MEMCPY": _read_copy, "MEMSET": _read_fill}
