"""Changing row counts share a bounded number of executables, and give the results of their own shapes."""

import itertools
import random

import jax.numpy as jnp
import pytest
import torch
from torch import nn

import jaxq
import torch_bridge
from tests import oracle
from tests.bridge.support import assert_same, randn, rmsquant_tensors, to_numpy
from tests.bridge.test_experts import layer
from tests.support import assert_product, exact_product
from torch_bridge.compat import fp8_mm, nvfp4
from torch_bridge.runtime import buckets, plans
from torch_bridge.runtime.cache import Cache

pytestmark = pytest.mark.unoptimized


@pytest.fixture(autouse=True)
def fresh_caches(monkeypatch):
    for name in ("plans", "executables", "_exact_rows"):
        monkeypatch.setattr(plans, name, Cache(1000))


@pytest.fixture
def always_padded(monkeypatch):
    monkeypatch.setattr(buckets, "EXACT_SIZES", 0)


def test_every_row_count_up_to_8192_fits_one_of_22_sizes():
    exact = buckets.ExactRows()
    sizes = {rows: exact.rows_to_compile(rows) for rows in range(1, 8193)}
    assert len(set(sizes.values())) == 22
    assert set(sizes.values()) - set(buckets.sizes(8192)) == {3, 5, 6, 7}
    assert all(rows <= size < (1.5 if rows > 512 else 2) * rows for rows, size in sizes.items())


def test_a_thousand_row_counts(device):
    x = randn(8192, 32, device=device)
    want = x.abs().amax(1).cummax(0).values.float()
    for rows in random.Random(0).choices(range(1, 8193), k=1000):
        assert torch_bridge.amax(x[:rows]) == want[rows - 1]
    assert len(plans.executables) <= 22


@pytest.mark.usefixtures("always_padded")
@pytest.mark.parametrize("name", ["fp8", "fp8_row", "nvfp4", "fp8_32x32"])
def test_padded_quantizers(name, device):
    x = randn(3, 7, 64, device=device)
    want, q = oracle.quantize(to_numpy(x), name), torch_bridge.quantize(x, name)
    assert_same(q.codes, want.codes)
    assert_same(q.scales, want.scales)
    assert_same(torch_bridge.dequantize(q), want.values(oracle.BF16))


@pytest.mark.usefixtures("nan_as_padding")
@pytest.mark.parametrize("op", ["linear", pytest.param("moe", marks=pytest.mark.slow)])
def test_rows_that_are_not_real_reach_no_result_or_gradient(op, device, monkeypatch):
    x, experts = randn(8, 128, device=device).requires_grad_(), layer(device)[0]
    w, ids = (
        torch_bridge.quantize(randn(32, 128, device=device), "nvfp4"),
        torch.arange(16, device=device).view(8, 2) % 4,
    )

    def results():
        rows = x[:5]
        y = (
            experts(rows, ids[:5], rows[:, :2].detach())
            if op == "moe"
            else torch_bridge.linear(rows, w, act_format="fp8")
        )
        return y, *torch.autograd.grad(y.square().sum(), rows)

    x.data[5:] = torch.nan
    want = results()
    plans.plans, plans._exact_rows = Cache(1000), Cache(1000)
    monkeypatch.setattr(buckets, "EXACT_SIZES", 0)
    torch.testing.assert_close(results(), want)


@pytest.mark.usefixtures("always_padded")
def test_padded_scales_in_the_128x4_layout(device):
    x = randn(300, 64, device=device)
    _, scales = nvfp4.nvfp4_quantize(x, torch.tensor(512.0))
    want = jaxq.swizzle_scales(oracle.quantize(to_numpy(x), "nvfp4", scale=2.0**-9).scales)
    assert_same(scales, want.view(jnp.uint8).reshape(384, 4))


@pytest.mark.usefixtures("always_padded")
def test_the_groups_of_a_batched_product_are_not_rows(device):
    x, w = (
        randn(5, 3, 64, device=device).requires_grad_(),
        torch_bridge.quantize(randn(3, 32, 64, device=device), "fp8_32x32"),
    )
    y = torch_bridge.batched_linear(x, w, out_dtype=torch.float32)
    values = torch_bridge.dequantize(w, torch.float32)
    torch.testing.assert_close(y, torch.einsum("tgd,grd->tgr", x.float(), values))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], values.sum(1).expand_as(x).bfloat16())


def test_padding_changes_no_bit(device, monkeypatch):
    x, *parameters = rmsquant_tensors(21, device, 256)
    x, routes = x.view(3, 7, 256), randn(3, 7, device=device)

    def results():
        plans.plans, plans._exact_rows = Cache(1000), Cache(1000)
        rounded = torch_bridge.fake_quantize(x, "nvfp4", tile=(8, 32), key=5)
        return rounded, torch_bridge.swiglu_qdq(x, x, routes), torch_bridge.rmsquant(x, *parameters)[0]

    exact = results()
    monkeypatch.setattr(buckets, "EXACT_SIZES", 0)
    for got, want in zip(results(), exact, strict=True):
        assert_same(got, want)
    assert len(plans.executables) == 6


@pytest.mark.usefixtures("always_padded")
def test_a_weight_with_as_many_rows_as_the_bucket_keeps_them(device):
    x, w = (randn(rows, 64, device=device, dtype=torch.float32, seed=rows).requires_grad_() for rows in (13, 16))
    g = randn(13, 16, device=device, dtype=torch.float32)
    y = torch_bridge.linear(x, w)
    y.backward(g)
    for got, a, b in ((y, x, w), (x.grad, g, w.T), (w.grad, g.T, x.T)):
        assert_product(to_numpy(got), exact_product(to_numpy(a), to_numpy(b)), 1e-5)
    one = torch.ones(1, device=device)
    gradients = fp8_mm.fp8_linear_backward_scaled(
        g.bfloat16(), x.bfloat16(), w.bfloat16(), [1, 1, 1], *[one] * 6, one.clone()
    )
    assert [each.shape for each in gradients] == [(13, 64), (16, 64), (16,)]


@pytest.mark.usefixtures("always_padded")
def test_padding_hides_no_mistake():
    with pytest.raises(RuntimeError, match=r"up has shape \(16, 32\), but must have shape \(13, 32\)"):
        torch_bridge.swiglu_qdq(randn(13, 32), randn(16, 32))
    with pytest.raises(RuntimeError, match=r"\(13, 33\)"):
        torch_bridge.act_qdq(randn(13, 33))


def test_after_a_warm_up_no_row_count_compiles(device, compiles):
    model = torch_bridge.quantize_model(nn.Sequential(nn.Linear(64, 32)).to(device), "fp8_row")
    x, weight = randn(2, 6, 64, device=device, dtype=torch.float32), model[0].weight.clone()
    before = model(x[:1, :3])
    assert_same(torch_bridge.warm_up(model, x[:1, :3], max_rows=12), before)
    assert compiles
    compiles.clear()
    for batch, tokens in itertools.product((1, 2), range(1, 7)):
        part = x[:batch, :tokens]
        torch.testing.assert_close(model(part), part @ weight.T + model[0].bias, atol=0.02, rtol=0)
    assert not compiles


def test_a_warm_up_that_fails_is_over():
    with pytest.raises(RuntimeError, match=r"\(3, 33\)"):
        torch_bridge.warm_up(torch_bridge.act_qdq, randn(3, 33), max_rows=4)
    with pytest.raises(RuntimeError, match="max_rows is 0"):
        torch_bridge.warm_up(print, max_rows=0)
    torch_bridge.amax(randn(3, 32))
    assert len(plans.executables) == 1


def test_caches_are_bounded(device):
    plans.plans.capacity = plans.executables.capacity = 2
    double = torch_bridge.wrap(lambda x: jnp.multiply(x, 2))
    for size in (1, 2, 3, 4, 1):
        assert double(torch.ones(size, device=device)).tolist() == [2] * size
    assert len(plans.plans) == len(plans.executables) == 2
