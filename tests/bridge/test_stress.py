"""Replays under the conditions that could give one the wrong memory."""

import concurrent.futures
import contextlib
import gc
import itertools

import jax.numpy as jnp
import pytest
import torch

from tests.bridge.support import assert_same, randn
from tests.bridge.test_shortcut import packed
from torch_bridge import wrap
from torch_bridge.runtime import buckets, plans, private, shortcut
from torch_bridge.runtime.cache import Cache

pytestmark = pytest.mark.unoptimized


def side_stream(device):
    if device == "cpu":
        return contextlib.nullcontext()
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.default_stream())
    return torch.cuda.stream(stream)


def test_inputs_that_overlap_at_any_offset(device):
    function = wrap(lambda a, b: (jnp.sort(a) - b, b))  # The sort needs a temporary.
    flat = randn(1024, device=device, dtype=torch.float32)
    for starts in itertools.product((0, 1, 64, 256, 768), repeat=2):
        a, b = (flat[start : start + 256] for start in starts)
        difference, copied = function(a, b)
        assert_same(difference, a.sort().values - b)
        assert_same(copied, b)


def test_threads_on_their_own_streams_share_a_padded_plan_while_it_is_evicted(device, monkeypatch):
    monkeypatch.setattr(buckets, "EXACT_SIZES", 0)
    layer, inputs = packed("fp8_row", device), [randn(rows, 64, device=device, seed=rows) for rows in (5, 6, 7, 8)]
    with torch.no_grad():
        expected = [layer(x) for x in inputs]

    @torch.no_grad()
    def work(x, want):
        with side_stream(device):
            for step in range(3):
                for got in [layer(x.clone()) for _ in range(30)]:
                    assert_same(got, want)
                if step == 1 and len(x) == 5:
                    plans.executables.clear()
                    shortcut.shortcuts.clear()

    with concurrent.futures.ThreadPoolExecutor(len(inputs)) as pool:
        list(pool.map(work, inputs, expected))


@pytest.mark.gpu
def test_a_replay_that_is_queued_outlives_its_executable(monkeypatch):
    monkeypatch.setattr(plans, "executables", Cache(1))
    table = torch.linspace(0, 1, 2**16)
    scale, x = wrap(lambda x: x * table.numpy()), torch.ones(2**16, device="cuda")
    with side_stream("cuda"):
        scale(x)
        torch.cuda._sleep(10**9)
        y = scale(x)
        plans.executables.clear()
        gc.collect()
        assert_same(y, table)


@pytest.mark.gpu
def test_running_out_of_memory_raises_and_spoils_nothing():
    repeat, x = wrap(lambda x: jnp.tile(x, 2**16)), torch.ones(2**10, device="cuda")
    repeat(x)
    torch.cuda.empty_cache()
    limit = (torch.cuda.memory_reserved() + 2**29) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(limit)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            [repeat(x) for _ in range(64)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (repeat(x) == 1).all()


@pytest.mark.gpu
@torch.no_grad()
def test_a_layer_allocates_on_its_own_gpu_while_torch_is_on_another(monkeypatch):
    layer, x = packed("fp8_row", "cuda"), randn(8, 64, device="cuda")
    want = layer(x)
    monkeypatch.setattr(private, "current_device", lambda: x.device.index + 1)
    monkeypatch.delattr(private, "empty_on_current_gpu")
    assert_same(layer(x), want)
