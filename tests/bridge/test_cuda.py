"""Recorded launches: streams, CUDA graphs, and what goes through DLPack instead."""

import gc
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxq
import torch_bridge
from tests.bridge.support import assert_same, randn, rmsquant_tensors
from tests.support import run_python
from torch_bridge import wrap
from torch_bridge.runtime import buckets, plans
from torch_bridge.runtime.cache import Cache
from torch_bridge.runtime.recording.steps import Slot

pytestmark = pytest.mark.gpu
replay = pytest.importorskip("torch_bridge.runtime.recording.replay")  # It needs CUDA's bindings.

TABLE = np.linspace(0, 1, 256 * 256, dtype=np.float32).reshape(256, 256)


def fp8_product(x):
    return jaxq.linear(jnp.tile(x, (16, 1)), jaxq.quantize(jnp.tile(x, (16, 1)), "fp8_row"), act_format="fp8")


PROGRAMS = {
    "triton": jaxq.act_qdq,
    "mosaic in clusters": fp8_product,
    "cublas": lambda x: jnp.tile(x, (16, 8)) @ jnp.tile(x, (8, 16)),
    "reference product": lambda x: jaxq.linear(x, jaxq.quantize(x, "nvfp4")),
    "sort, gather and copy": lambda x: (x[jnp.argsort(x[:, 0])], x, jnp.sort(x.ravel())),
    "memset": lambda x: (jnp.zeros((512, 512)), jnp.zeros((1024, 256), x.dtype).at[jnp.arange(256) * 3].set(x)),
    "constant beside a temporary": lambda x: jnp.cumsum(x.astype(jnp.float32) * TABLE, 0).T @ TABLE,
    "slices": lambda x: (x[128:], x[:1], jnp.concatenate([x[200:], x[:56]]), x[:128, :64] @ x[192:, 128:]),
    "counted loop": lambda x: jax.lax.scan(lambda carry, row: (carry + row, carry * row), x[0], x[:5])[1],
}


def captured(function, *inputs):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function(*inputs)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = function(*inputs)
    return graph, jax.tree.leaves(outputs)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_replay_with_new_values_gives_jaxs_bits(name):
    x = randn(256, 256, device="cuda")
    graph, outputs = captured(wrap(PROGRAMS[name]), x)
    for seed in (1, 2):
        x.copy_(randn(256, 256, seed=seed))
        want = jax.block_until_ready(jax.jit(PROGRAMS[name])(torch_bridge.to_jax(x)))  # Unrelated JAX work, too.
        for output in outputs:
            output.fill_(torch.nan)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
            for got, expected in zip(outputs, jax.tree.leaves(want), strict=True):
                assert_same(got, expected)


@pytest.mark.parametrize(("format", "act_format"), [("nvfp4", None), ("fp8_row", "fp8_row")])
def test_a_product_that_starts_early_waits_for_its_operands(format, act_format):
    """Each one reads what the last kernel wrote, and writes where an earlier one read."""
    x, w = randn(8, 2048, device="cuda"), randn(2048, 2048, device="cuda", seed=1) * 2048**-0.5

    def chain(x, between=lambda: None):
        for step in range(8):
            q = torch_bridge.quantize(w.roll(step, 0), format)
            for _ in range(4):
                between()
                x = torch_bridge.linear(x, q, act_format=act_format)
        return x

    graph, [got] = captured(chain, x)
    for seed in range(2, 8):
        x.copy_(randn(8, 2048, seed=seed))
        graph.replay()
        assert_same(got, chain(x, torch.cuda.synchronize))


@pytest.mark.parametrize(("rows", "exact_sizes"), [(2, 4), (37, 0)])
def test_rmsquant_in_a_graph(rows, exact_sizes, monkeypatch):
    monkeypatch.setattr(buckets, "EXACT_SIZES", exact_sizes)
    inputs = rmsquant_tensors(rows, "cuda")
    want = torch_bridge.rmsquant(*inputs)
    graph, outputs = captured(torch_bridge.rmsquant, *inputs)
    graph.replay()
    assert all(map(torch.equal, outputs, want))


def watch_copies(monkeypatch):
    copies, pad = [], replay.Recording._padded
    monkeypatch.setattr(replay.Recording, "_padded", lambda *args: copies.append(args[1].shape) or pad(*args))
    return copies


@pytest.mark.parametrize("act_format", [None, "fp8_row", "nvfp4"])
def test_rows_are_padded_without_a_copy(act_format, monkeypatch):
    monkeypatch.setattr(buckets, "EXACT_SIZES", 0)
    x, q = randn(64, 512, device="cuda"), torch_bridge.quantize(randn(256, 512, device="cuda", seed=1), "nvfp4")
    x[37:] = 0
    want = torch_bridge.linear(x, q, act_format=act_format)[:37]
    x[37:50], x[50:] = torch.nan, 1e30
    copies = watch_copies(monkeypatch)
    assert_same(torch_bridge.linear(x[:37], q, act_format=act_format), want)
    assert not copies


@pytest.mark.parametrize("choice", ["nvfp4", "fp8", "fp8_block"])
def test_rows_that_end_an_allocation_are_not_copied_either(choice, monkeypatch):
    monkeypatch.setattr(buckets, "EXACT_SIZES", 0)
    model = torch.nn.Sequential(torch.nn.Linear(2048, 2048, bias=False, device="cuda", dtype=torch.bfloat16))
    model = (torch_bridge.quantize_model if choice == "nvfp4" else torch_bridge.train_model)(model, choice)

    def at_the_end(values):
        torch.cuda.empty_cache()
        last = torch.empty(2**27, dtype=values.dtype, device="cuda")[-values.numel() :]
        assert not replay._can_read(last, last.nbytes + 1)
        return last.view_as(values).copy_(values)

    def step(x, g):
        y = model(x.requires_grad_())
        return y, *torch.autograd.grad(y, [x, *model.parameters()], g)

    x, g = (randn(1100, 2048, device="cuda", seed=seed) for seed in (0, 1))
    want, copies = step(x.clone(), g), watch_copies(monkeypatch)
    assert all(map(torch.equal, step(at_the_end(x), at_the_end(g)), want))
    assert not copies


def test_nothing_is_read_past_an_allocation():
    torch.cuda.empty_cache()
    x = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    end = next(s["address"] + s["total_size"] for s in torch.cuda.memory_snapshot() if _holds(s, x))
    assert replay._can_read(x, end - x.data_ptr())
    assert not replay._can_read(x, end - x.data_ptr() + 1)


def _holds(segment, t):
    return 0 <= t.data_ptr() - segment["address"] < segment["total_size"]


@torch.no_grad()
def test_warm_experts_go_straight_to_their_plan(monkeypatch):
    def layer(seed):
        weights = (randn(4, 128, 128, device="cuda", seed=seed + index) / 8 for index in range(3))
        return torch_bridge.Experts(*(torch_bridge.quantize(w, "nvfp4") for w in weights))

    first, second, (weights, ids) = layer(0), layer(3), randn(2, 4, device="cuda").topk(2)
    x = randn(2, 128, device="cuda")
    want = torch_bridge.moe(x, second, ids, weights)
    first(x, ids, weights)
    monkeypatch.setattr(torch_bridge.nn.experts, "moe", None)
    assert_same(second(x, ids, weights), want)


def test_a_graph_outlives_the_caches(monkeypatch):
    monkeypatch.setattr(plans, "executables", Cache(1))
    x = torch.ones(256, 256, device="cuda")
    graph, [y] = captured(wrap(lambda x: x * TABLE), x)
    wrap(lambda x: x - TABLE.T)(x)
    jax.clear_caches()
    gc.collect()
    x.fill_(2)
    unrelated = []
    for _ in range(2):
        y.fill_(torch.nan)
        graph.replay()
        assert_same(y, 2 * TABLE)
        unrelated += jax.block_until_ready([jnp.full(TABLE.shape, np.nan, np.float32) for _ in range(16)])


def test_a_warm_call_waits_for_its_stream_and_not_for_the_gpu():
    x = torch.zeros(8, 128, device="cuda")
    torch_bridge.fake_quantize(x, "fp8")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x.fill_(1)
        torch_bridge.fake_quantize(x, "fp8")  # Gives this stream its memory.
        torch.cuda._sleep(2 * 10**9)
        y = torch_bridge.fake_quantize(x.fill_(448), "fp8")
        assert not stream.query()
        assert (y == 448).all()


def test_an_unaligned_tensor_after_an_aligned_one():
    flat = randn(4097, device="cuda")
    torch_bridge.act_qdq(flat[:-1])
    assert_same(torch_bridge.act_qdq(flat[1:]), torch_bridge.act_qdq(flat[1:].cpu()))


def test_a_first_call_inside_a_capture_is_refused():
    negate, x = wrap(jnp.negative), torch.ones(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        x.add_(0)
        with pytest.raises(RuntimeError, match="once before the capture"):
            negate(x)
    assert negate(x).tolist() == [-1] * 4


def test_what_cannot_be_recorded_says_so_once_and_is_refused_in_a_capture():
    grow = wrap(lambda x: jax.lax.while_loop(lambda x: x[0] < 100, lambda x: x * 2, x))
    x = torch.ones(4, device="cuda")
    with pytest.warns(torch_bridge.SlowPathWarning, match="control flow"):
        assert grow(x).tolist() == [128] * 4
    with torch.cuda.stream(torch.cuda.Stream()):
        assert grow(torch.full((2,), 75.0, device="cuda")).tolist() == [150] * 2
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        x.add_(0)
        with pytest.raises(RuntimeError, match="cannot capture"):
            grow(x)


def test_a_recording_with_a_missed_pointer_is_not_trusted(monkeypatch):
    from torch_bridge.runtime.recording import replay

    find_slots = replay.find_slots
    monkeypatch.setattr(
        replay, "find_slots", lambda *args: [each for each in find_slots(*args) if each != Slot(each.word, 0, 0)]
    )
    with pytest.warns(torch_bridge.SlowPathWarning, match="other bits"):
        assert wrap(jnp.square)(torch.full((4,), 3.0, device="cuda")).tolist() == [9] * 4


def test_recording_leaves_another_threads_jax_work_alone():
    increment, done, steps = jax.jit(lambda x: x + 1), threading.Event(), []

    def count():
        total = jnp.zeros(1024, jnp.int32)
        while not done.is_set():
            total = increment(total)
            steps.append(np.asarray(total)[0])

    thread = threading.Thread(target=count)
    thread.start()
    try:
        for n in range(8):
            assert wrap(lambda x, n=n: x + n)(torch.ones(4, device="cuda")).tolist() == [1 + n] * 4
    finally:
        done.set()
        thread.join()
    assert steps
    assert steps == list(range(1, len(steps) + 1))


def test_jax_holds_no_memory_after_a_call():
    def held():
        return jax.devices()[0].memory_stats()["bytes_in_use"], torch.cuda.memory_allocated()

    x = randn(1024, 1024, device="cuda")
    gc.collect()
    before = held()
    for _ in range(100):
        torch_bridge.fake_quantize(x, "fp8_e5m2")
    assert held() <= before


def test_a_call_leaves_half_the_gpu_to_torch():
    """Other workers need the GPU's memory too, so beside them this looks only at what JAX has reserved."""
    program = f"""
import os
for name in ("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"):
    os.environ.pop(name, None)
import jax, torch, torch_bridge
torch_bridge.act_qdq(torch.ones(32, device="cuda"))
total = torch.cuda.mem_get_info()[1]
if {"PYTEST_XDIST_WORKER" not in os.environ}:
    torch.empty(total // 2, dtype=torch.uint8, device="cuda")
jax.numpy.ones(32).block_until_ready()
stats = jax.devices()[0].memory_stats()
print(stats.get("pool_bytes", stats["bytes_in_use"]) / total)
"""
    assert float(run_python(program)) < 0.1


def test_cuda_tensors_with_a_jax_for_the_cpu():
    program = """
import torch, torch_bridge
try:
    torch_bridge.act_qdq(torch.ones(32, device="cuda"))
except RuntimeError as error:
    print(error)
"""
    assert "`cuda` extra" in run_python(program, JAX_PLATFORMS="cpu")
