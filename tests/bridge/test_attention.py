"""Attention and its cache on tensors."""

import copy

import numpy as np
import pytest
import torch

import jaxq
import torch_bridge
from benchmarks.clock import capture
from tests.bridge.support import assert_same, randn, to_numpy
from tests.support import on_a_gpu_but

pytestmark = pytest.mark.unoptimized


def assert_near(got, want, tolerance=1e-2):
    got, want = (np.float64(to_numpy(each) if isinstance(each, torch.Tensor) else each) for each in (got, want))
    assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)


def test_attention_and_its_gradient_are_torchs(device):
    q, k, v = (
        randn(2, 11, heads, 64, device=device, seed=seed).requires_grad_() for seed, heads in enumerate([4, 2, 2])
    )
    got = torch_bridge.attention(q, k, v, format=None, is_causal=True)
    wide = (each.float().transpose(1, 2) for each in (q, k, v))
    want = torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=True, enable_gqa=True).transpose(1, 2)
    results = ((out, *torch.autograd.grad(out.square().sum(), (q, k, v))) for out in (got, want))
    for pair in zip(*results, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("format", on_a_gpu_but(["fp8", None], "fp8"))
def test_a_cache_is_written_in_place_and_holds_what_jaxs_does(format, device):
    k, v, q = (randn(2, 3, heads, 64, device=device, seed=seed) for seed, heads in enumerate([2, 2, 4]))
    ours, jaxs = torch_bridge.KVCache.empty(2, 6, 2, 64, format, device=device), jaxq.KVCache.empty(2, 6, 2, 64, format)
    addresses = [each.data_ptr() for each in ours.key_parts]
    for counts, k, v in ([3, 1], k, v), ([3, 2], v, k):  # noqa: B020
        ours.append(k, v, torch.tensor(counts, device=device))
        jaxs = jaxs.append(to_numpy(k), to_numpy(v), counts)
    assert [each.data_ptr() for each in ours.key_parts] == addresses
    for pair in zip((*ours.key_parts, *ours.value_parts), (*jaxs.key_parts, *jaxs.value_parts), strict=True):
        assert_same(*pair)
    assert_near(torch_bridge.cached_attention(q, ours), jaxq.cached_attention(to_numpy(q), jaxs))

    before = copy.deepcopy(ours)
    if device == "cpu":
        with pytest.raises(RuntimeError, match="sequence 0 would have 9 tokens"):
            ours.append(k, v)
    else:
        assert ours.append(k, v).overflowed.tolist() == [True, False]
        assert torch_bridge.cached_attention(q, ours).isnan().flatten(1).all(1).tolist() == [True, False]
    assert torch.equal(ours.key_parts[0][0], before.key_parts[0][0])


def test_padding_need_not_fit_in_a_cache(device):
    k, v = (randn(2, 7, 1, 64, device=device, seed=seed) for seed in range(2))
    ours, jaxs = torch_bridge.KVCache.empty(2, 4, 1, 64, device=device), jaxq.KVCache.empty(2, 4, 1, 64)
    for counts in [4, 1], [0, 2]:
        ours.append(k, v, torch.tensor(counts, device=device))
        jaxs = jaxs.append(to_numpy(k), to_numpy(v), counts)
    assert ours.lengths.tolist() == [4, 3]
    for pair in zip((*ours.key_parts, *ours.value_parts), (*jaxs.key_parts, *jaxs.value_parts), strict=True):
        assert_same(*pair)

    ours.lengths.zero_()
    counts = torch.tensor([5, 4], device=device)
    if device == "cpu":
        with pytest.raises(RuntimeError, match="sequence 0 would have 5 tokens"):
            ours.append(k, v, counts)
    else:
        assert ours.append(k, v, counts).overflowed.tolist() == [True, False]


@pytest.mark.slow
def test_a_growing_length_compiles_only_for_a_new_bucket(compiles):
    cache, x = torch_bridge.KVCache.empty(1, 64, 1, 16), randn(1, 16, 1, 16)
    for tokens in range(9, 14):
        compiles.clear()
        new = x[:, :tokens]
        torch_bridge.cached_attention(new, cache.append(new, new))
        torch_bridge.attention(new, new, new)
        assert bool(compiles) == (tokens == 9)


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["graph", "compile"])
def test_a_step_can_be_captured(how):
    device = "cuda"
    x, (cache, eager) = (
        randn(2, 1, 2, 64, device=device),
        (torch_bridge.KVCache.empty(2, 8, 2, 64, device=device) for _ in "ab"),
    )

    def step(cache):
        return torch_bridge.cached_attention(x, cache.append(x, -x))

    if how == "graph":
        graph, out = capture(lambda: step(cache))
        cache.lengths.zero_()
    for seed in range(3):
        x.copy_(randn(*x.shape, seed=seed))
        if how == "graph":
            graph.replay()
        else:
            out = torch.compile(step, backend="aot_eager", fullgraph=True)(cache)
        assert torch.equal(out, step(eager))


def test_bad_calls():
    cache, x = torch_bridge.KVCache.empty(1, 4, 1, 16), randn(1, 3, 1, 16)
    for call, message in [
        (lambda: torch_bridge.KVCache.empty(1, 4, 1, 16, "int4"), "a cache takes"),
        (lambda: cache.append(x, x[:, :2]), "v has shape"),
        (lambda: cache.append(x, x, [4]), "counts holds 4"),
        (lambda: cache.append(x, x, 2), "pass a tensor or a list"),
        (lambda: cache.append(*[randn(1, 5, 1, 16)] * 2), "k has 5 tokens"),
        (lambda: torch_bridge.cached_attention(x, (x, x)), "pass a KVCache"),
        (lambda: torch_bridge.attention(x, x, x[:, :2]), "v has shape"),
        (lambda: torch_bridge.attention(x, x, x, key_value_seq_lengths=torch.tensor([4])), "holds 4"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
