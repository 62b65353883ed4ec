"""The clocks, each for both frameworks: kernels' durations from CUPTI, events around a CUDA graph, and wall time."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping

import jax
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.runner import alone
from jaxq.formats.typing import PyTree

Contestant = Callable[[], PyTree]

_MARKER_KERNEL = "bitwise_not"


def race(contestants: Mapping[str, Contestant], rounds: int) -> dict[str, float]:
    """The median GPU time of each contestant in microseconds, while any of its kernels runs. They take turns."""
    marker = torch.zeros(1, dtype=torch.uint8, device="cuda")
    names = list(contestants)
    # Each round starts one further on, so that nobody always inherits the same cache or clock rate.
    order = [names[(start + offset) % len(names)] for start in range(rounds) for offset in range(len(names))]
    for contestant in contestants.values():
        _finish(contestant())
    with alone(), profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for name in order:
            _finish(contestants[name]())
            _finish(marker.bitwise_not_())

    calls: list[list[tuple[float, float]]] = [[]]
    on_gpu = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    for event in sorted(on_gpu, key=lambda event: event.time_range.start):
        if _MARKER_KERNEL in event.name:
            calls.append([])
        else:
            calls[-1].append((event.time_range.start, event.time_range.end))
    totals = list(map(busy_time, calls))
    if len(totals) != len(order) + 1 or not all(totals[:-1]):
        raise RuntimeError(f"the profiler saw {len(totals) - 1} of {len(order)} calls")
    return {
        name: statistics.median(total for each, total in zip(order, totals, strict=False) if each == name)
        for name in names
    }


def busy_time(kernels: Iterable[tuple[float, float]]) -> float:
    """From their starts and ends. Overlaps count once, since a dependent launch starts early and then waits."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(kernels):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def capture(function: Callable[[], PyTree]) -> tuple[torch.cuda.CUDAGraph, PyTree]:
    """A CUDA graph of a warm call, replayed once, and the tensors that it writes."""
    _finish(function())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        result = function()
    graph.replay()
    return graph, result


@alone()
def race_graphs(graphs: Mapping[str, torch.cuda.CUDAGraph], rounds: int) -> dict[str, float]:
    """The median time in microseconds from a graph's start to its end. They take turns."""
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in graphs}
    past_the_l2 = torch.zeros(2**28, dtype=torch.float32, device="cuda")
    for _ in range(rounds):
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            past_the_l2.sum()  # It also keeps the GPU busy while the host launches the graph.
            start.record()
            graph.replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.median(1e3 * start.elapsed_time(end) for start, end in own) for name, own in events.items()
    }


@alone()
def seconds(call: Callable[[], object]) -> float:
    """In wall time, from an idle GPU to an idle one."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _finish(result: PyTree) -> None:
    jax.block_until_ready(result)
    torch.cuda.synchronize()
