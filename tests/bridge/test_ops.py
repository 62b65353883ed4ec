"""The ops on torch tensors."""

import pytest
import torch

import torch_bridge
from tests import oracle
from tests.bridge.support import assert_same, randn, to_numpy
from tests.support import assert_product, exact_product

pytestmark = pytest.mark.unoptimized

VIEWS = {
    "transposed": lambda m: m.T,
    "sliced": lambda m: m[:, :32],
    "stepped": lambda m: m[::2, ::2],
    "expanded": lambda m: m[:1].expand(5, 64),
    "offset": lambda m: m.flatten()[1:129],
    "one row": lambda m: m.view(128, 32)[:, :1].T,
    "empty": lambda m: m[:0],
    "lazily negated": lambda m: torch.complex(m.float(), m.float()).conj().imag[:1, :1].expand(1, 32),
    "parameter": torch.nn.Parameter,
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_view_gives_the_result_of_its_values(view, device):
    x = VIEWS[view](randn(64, 64, device=device))
    assert_same(torch_bridge.to_jax(x), x)
    got = torch_bridge.act_qdq(x)
    assert got.is_contiguous()
    assert got.device == x.device
    assert_same(got, oracle.act_qdq(to_numpy(x)) if x.numel() else x)


def test_a_slice_narrower_than_a_block(device):
    x = randn(64, 64, device=device)[:, :3]
    assert_same(torch_bridge.to_jax(x), x)
    assert_same(torch_bridge.fake_quantize(x, "mxfp8"), oracle.quantize(to_numpy(x), "mxfp8").values(oracle.BF16))


@pytest.mark.parametrize("name", ["fp8", "fp8_128x128", "mxfp8", "nvfp4"])
def test_quantizers(name, device):
    x = randn(3, 5, 96, device=device)
    want = oracle.quantize(to_numpy(x), name)
    q = torch_bridge.quantize(x, name)
    assert_same(q.codes, want.codes)
    assert_same(q.scales, want.scales)
    assert_same(torch_bridge.fake_quantize(x, name), want.values(oracle.BF16))
    rebuilt = torch_bridge.from_parts(q.codes, q.scales, name, global_scale=q.global_scale)
    assert_same(torch_bridge.dequantize(rebuilt, torch.float32), want.exact)


def test_a_seed_repeats_stochastic_rounding(device):
    x = randn(8, 64, device=device)
    first, again, other = (torch_bridge.fake_quantize(x, "mxfp4", key=seed) for seed in (1, 1, 2))
    assert_same(first, again)
    assert not torch.equal(first, other)


def test_a_fused_feed_forward_layer_and_its_gradient(device):
    x, (gate_up, down) = randn(3, 64, device=device), (randn(n, 64, device=device, seed=n) / 8 for n in (128, 64))
    packed = [torch_bridge.quantize(w, "nvfp4") for w in (gate_up, down)]
    ours, plain = x.clone().requires_grad_(), x.float().requires_grad_()
    got = torch_bridge.linear(torch_bridge.swiglu_linear(ours, packed[0]), packed[1], residual=ours)
    gate_up, down = (torch_bridge.dequantize(w, torch.float32) for w in packed)
    gate, up = (plain @ gate_up.T).chunk(2, -1)
    want = plain + (torch.nn.functional.silu(gate) * up) @ down.T
    (got.sum() + want.sum()).backward()
    torch.testing.assert_close((got.float(), ours.grad.float()), (want, plain.grad), atol=0.03, rtol=0.02)


def test_autocast_leaves_a_residual_wide(device):
    x, w = torch.ones(3, 64, device=device), torch_bridge.quantize(torch.ones(8, 64, device=device), "mxfp4")
    with torch.autocast(device, torch.bfloat16):
        assert_same(torch_bridge.linear(x, w, residual=x[:, :8] * 1001), x[:, :8] * 1065)


def test_linear_and_its_gradients(device):
    x = randn(2, 5, 128, device=device, dtype=torch.float32).requires_grad_()
    bias = randn(16, device=device, dtype=torch.float32).requires_grad_()
    w = randn(16, 128, device=device, seed=1)
    y = torch_bridge.linear(x, torch_bridge.quantize(w, "fp8_row"), bias, act_format="fp8")
    rounded_x, rounded_w = oracle.quantize(to_numpy(x), "fp8").exact, oracle.quantize(to_numpy(w), "fp8_row").exact
    assert_product(to_numpy(y), exact_product(rounded_x, rounded_w, to_numpy(bias)), 1e-3)
    y.sum().backward()  # Its cotangent has strides of 0.
    torch.testing.assert_close(x.grad.cpu(), torch.tensor(rounded_w).sum(0).expand(2, 5, 128))
    assert bias.grad.tolist() == [10] * 16


def test_backward_through_cat(device):
    x, cotangent = randn(4, 32, device=device).requires_grad_(), randn(4, 64, device=device, seed=1)
    torch.cat([x.detach(), torch_bridge.fake_quantize(x, "nvfp4")], 1).backward(cotangent)
    assert_same(x.grad, cotangent[:, 32:])


def test_a_qtensor_is_a_constant(device):
    q = torch_bridge.quantize(randn(4, 32, device=device).requires_grad_(), "fp8_row")
    assert not q.codes.requires_grad
    assert not q.scales.requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: torch_bridge.quantize(x, "fp6"), "unknown format"),
        (lambda x: torch_bridge.quantize(x.double(), "fp8"), "x is float64"),
        (lambda x: torch_bridge.act_qdq(x.long()), "x is int64"),
        (lambda x: torch_bridge.linear(x, x.T), "K = 32"),
        (lambda x: torch_bridge.linear(x, x.to("meta")), "one device"),
        (lambda x: torch_bridge.dequantize(x), "pass a Q"),
    ],
)
def test_a_bad_call_is_a_runtime_error(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(randn(4, 32))
