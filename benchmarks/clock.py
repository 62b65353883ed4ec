"""One clock for both frameworks: kernel durations from CUPTI, through `torch.profiler`."""

import statistics
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Contestant = Callable[[], Any]

_MARKER_KERNEL = "bitwise_not"


def race(contestants: Mapping[str, Contestant], rounds: int) -> dict[str, float]:
    """The median GPU time of each contestant in microseconds, summed over its kernels. They take turns."""
    marker = torch.zeros(1, dtype=torch.uint8, device="cuda")
    names = list(contestants)
    # Each round starts one further on, so that nobody always inherits the same cache or clock rate.
    order = [names[(start + offset) % len(names)] for start in range(rounds) for offset in range(len(names))]
    for contestant in contestants.values():
        _finish(contestant())
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for name in order:
            _finish(contestants[name]())
            _finish(marker.bitwise_not_())

    totals = [0.0]
    on_gpu = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    for event in sorted(on_gpu, key=lambda event: event.time_range.start):
        if _MARKER_KERNEL in event.name:
            totals.append(0.0)
        else:
            totals[-1] += event.time_range.elapsed_us()
    if len(totals) != len(order) + 1 or not all(totals[:-1]):
        raise RuntimeError(f"the profiler saw {len(totals) - 1} of {len(order)} calls")
    return {
        name: statistics.median(total for each, total in zip(order, totals, strict=False) if each == name)
        for name in names
    }


def _finish(result: Any) -> None:
    jax.block_until_ready(result)
    torch.cuda.synchronize()
