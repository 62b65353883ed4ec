"""What the PyTorch bridge adds to a kernel: host time, replay time, memory and compiles."""

import functools
import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import torch

import jaxq
import torch_bridge
from benchmarks.clock import race
from benchmarks.measurement import ROUNDS, Copies, Count, Row, fp8_operands, randn, require
from benchmarks.memory_bound import SHAPE, rmsquant_inputs
from benchmarks.runner import alone
from jaxq.formats.typing import PyTree

HOST, OTHER_HOST = "bridge, host time", "bridge, host time of other calls"
LAYER_HOST = "bridge, host time of a packed layer"
REPLAY = "bridge, graph replay"
MEMORY, COMPILES = "bridge, memory", "bridge, compiles"


def measure() -> Iterator[Row | Count]:
    """Wall times come first, since the profiler slows launches ever after."""
    yield from _host_times()
    yield from _layers_host_times()
    yield from _memory_growth()
    yield from _changing_rows()
    yield _replay("rmsquant", "2x2048", rmsquant_inputs(2))
    yield _replay("act_qdq", "16384x4096", [randn(*SHAPE)])
    yield _replay("linear", "4096x4096x4096", fp8_operands(4096, 4096, 4096))


def _host_times() -> Iterator[Row]:
    x, rmsquant, (a, w) = randn(16, 2048), rmsquant_inputs(2), fp8_operands(16, 2048, 2048)
    trained = x.clone().requires_grad_()
    calls: list[tuple[str, str, Callable[[], object]]] = [
        (HOST, "act_qdq", lambda: torch_bridge.act_qdq(x)),
        (HOST, "quantize mxfp8", lambda: torch_bridge.quantize(x, "mxfp8")),
        (HOST, "rmsquant", lambda: torch_bridge.rmsquant(*rmsquant)),
        (HOST, "linear, FP8 by FP8", lambda: torch_bridge.linear(a, w)),
        (HOST, "linear, bf16 by FP8", lambda: torch_bridge.linear(x, w)),
        (OTHER_HOST, "act_qdq, tracked by autograd", lambda: torch_bridge.act_qdq(trained)),
    ]
    for group, work, call in calls:
        yield Row(group, work, _host_time(call), "torch.add", _host_time(lambda: torch.add(x, x)))


@torch.no_grad()
def _layers_host_times() -> Iterator[Row]:
    """With 16 rows, rounding them takes a second kernel."""
    wide = torch.nn.Linear(2048, 2048, device="cuda", dtype=torch.bfloat16)
    for (format, act_format), rows in itertools.product((("nvfp4", None), ("fp8_row", "fp8_row")), (1, 16)):
        x = randn(rows, 2048)
        [layer] = torch_bridge.quantize_model(torch.nn.Sequential(wide), format, act_format=act_format)
        ours, peer = (_host_time(functools.partial(each, x)) for each in (layer, wide))
        yield Row(
            LAYER_HOST, f"{format}, act_format={act_format}, {rows} row{'s' * (rows > 1)}", ours, "nn.Linear", peer
        )


def _host_time(call: Callable[[], object], calls: int = 200) -> float:
    """The median over bursts too short to fill the launch queue."""
    call()  # It may compile.
    bursts = []
    with alone():
        for _ in range(1 + ROUNDS):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            bursts.append(1e6 * (time.perf_counter() - start) / calls)
    return statistics.median(bursts[1:])


def _replay(op: str, shape: str, tensors: list[PyTree]) -> Row:
    inputs, in_torch, in_jax = Copies(*tensors), getattr(torch_bridge, op), jax.jit(getattr(jaxq, op))
    graphs = {}
    for copy in inputs.copies:
        in_torch(*copy)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            outputs = in_torch(*copy)
        graphs[id(copy[0])] = graph, outputs
    replay = inputs.in_torch(lambda first, *_: graphs[id(first)][0].replay())
    times = race({"replay": replay, "jax": inputs.in_jax(in_jax)}, ROUNDS)
    graph.replay()
    want = jax.tree.leaves(inputs.in_jax(in_jax)())
    require(all(map(torch.equal, jax.tree.leaves(outputs), map(torch_bridge.to_torch, want))), op)
    return Row(REPLAY, f"{op} {shape}", times["replay"], "the kernel from JAX", times["jax"])


def _memory_growth() -> Iterator[Count]:
    def megabytes() -> tuple[float, float]:
        torch.cuda.synchronize()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        free, total = torch.cuda.mem_get_info()
        return resident / 1e6, (total - free) / 1e6

    call = functools.partial(torch_bridge.fake_quantize, randn(64, 2048), "fp8")  # It needs a temporary.
    _host_time(call)
    with alone():  # What is free on the GPU depends on every process.
        before = megabytes()
        for _ in range(100_000):
            call()
        after = megabytes()
    for place, start, end in zip(("host", "GPU"), before, after, strict=True):
        yield Count(MEMORY, f"MB gained on the {place} over 100,000 calls", end - start)


def _changing_rows() -> Iterator[Row | Count]:
    x, compiles = randn(8192, 1024), []
    want = torch_bridge.to_torch(jaxq.act_qdq(torch_bridge.to_jax(x)))
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiles.append("backend_compile" in event)
    )
    for rows in random.Random(0).choices(range(1, 8193), k=1000):
        require(torch.equal(torch_bridge.act_qdq(x[:rows]), want[:rows]), f"act_qdq on {rows} rows")
    yield Count(COMPILES, "of act_qdq, for 1,000 random row counts up to 8192", sum(compiles))

    few = x[:13]
    yield Row(
        OTHER_HOST,
        "act_qdq, padded",
        _host_time(lambda: torch_bridge.act_qdq(few)),
        "torch.add",
        _host_time(lambda: torch.add(few, few)),
    )
