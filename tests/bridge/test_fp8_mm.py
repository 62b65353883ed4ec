"""`compat.fp8_mm`, with the tensors and tolerances that AstrAI holds its own kernels to."""

import pytest
import torch

from tests.bridge.support import randn
from torch_bridge.compat import fp8_mm

E4M3 = torch.float8_e4m3fn


def draw(seed, device, *shapes):
    torch.manual_seed(seed)
    return [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]


def with_scale(t):
    """The values of a tensor's codes, and its scale."""
    scale = torch.clamp(t.float().abs().max() / 448.0, min=1e-12)
    return torch.div(t.float(), scale).to(E4M3).float(), scale


def assert_near(got, want, atol=0.125, rtol=0.01):
    torch.testing.assert_close(got, want.bfloat16(), atol=atol, rtol=rtol)


@pytest.mark.parametrize(("m", "n", "k"), [(16, 8, 32), (17, 9, 33), (31, 15, 64), (32, 48, 96)])
def test_operands_quantized_on_the_way_in(m, n, k, device):
    a, b = draw(m + n + k, device, (m, k), (n, k))
    (qa, sa), (qb, sb) = with_scale(a), with_scale(b)
    assert_near(fp8_mm.fp8_mm(a, b, sa, sb), qa @ qb.T * sa * sb)


def test_a_layer_forward_and_backward(device):
    x, w, g, bias = draw(7, device, (19, 37), (13, 37), (19, 13), (13,))
    (qx, sx), (qw, sw), (qg, sg) = map(with_scale, (x, w, g))
    amax_x, amax_w, amax_g = (torch.full((1,), 1e9, device=device) for _ in range(3))
    y = fp8_mm.fp8_linear_forward_scaled(x, w, bias, sx, sw, 1 / sx, 1 / sw, amax_x, amax_w)
    dx, dw, db = fp8_mm.fp8_linear_backward_scaled(g, x, w, [1, 1, 1], sg, sw, sx, 1 / sg, 1 / sw, 1 / sx, amax_g)
    assert_near(y, qx @ qw.T * sx * sw + bias)
    assert_near(dx, qg @ qw * sg * sw)
    assert_near(dw, qg.T @ qx * sg * sx)
    torch.testing.assert_close(db, g.sum(0))
    assert [each.item() for each in (amax_x, amax_w, amax_g)] == [each.abs().max().item() for each in (x, w, g)]


def test_leading_axes_an_empty_bias_and_masks(device):
    x, w, g = draw(0, device, (2, 3, 32), (16, 32), (2, 3, 16))
    one, amax = torch.ones((), device=device), torch.zeros(1, device=device)
    y = fp8_mm.fp8_linear_forward_scaled(x, w, w.new_empty(0), one, one, one, one, amax, amax)
    assert torch.equal(y, fp8_mm.fp8_mm(x.flatten(0, 1), w, one, one).view(2, 3, 16))
    dx, dw, db = fp8_mm.fp8_linear_backward_scaled(g, x, w, [0, 0, 0], one, one, one, one, one, one, amax)
    assert (dx.shape, dw.shape, db.shape, amax.item()) == (x.shape, w.shape, (0,), g.abs().max().item())
    assert not dx.any()
    assert not dw.any()


def large_operands(seed, device):
    a, b = (each.to(E4M3) for each in draw(seed, device, (512, 4096), (4096, 4096)))
    return a, b, torch.tensor([2.5], device=device), a.double() @ b.double().T * 2.5


def test_operands_already_in_fp8(device):
    a, b, scale, exact = large_operands(11, device)
    got = fp8_mm.fp8_mm_prequant(a, b, scale)
    assert_near(got, exact, atol=6.0, rtol=0.05)
    if device == "cuda":
        scales = scale.expand(512, 1).contiguous(), torch.ones(1, 4096, device=device)
        assert_near(got, torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16), atol=2.0)


def test_fp8_output(device):
    a, b, scale, exact = large_operands(13, device)
    got = fp8_mm.fp8_mm_prequant_fp8(a, b, scale, torch.tensor([0.1], device=device))
    assert got.dtype == E4M3
    assert_near(got.bfloat16(), exact * 0.1, atol=1.0, rtol=0.05)


A, ONE = randn(4, 32), torch.ones(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fp8_mm.fp8_mm(A.float(), A, ONE, ONE), "a is torch.float32"),
        (lambda: fp8_mm.fp8_mm(A[None], A, ONE, ONE), "2-D"),
        (lambda: fp8_mm.fp8_mm(A, A[:, :16], ONE, ONE), "K = 32"),
        (lambda: fp8_mm.fp8_mm(A, A, torch.ones(2), ONE), "sx is"),
        (lambda: fp8_mm.fp8_mm(A, A, ONE, ONE.to("meta")), "one device"),
        (lambda: fp8_mm.fp8_mm_prequant(A, A, ONE), "float8_e4m3fn"),
        (lambda: fp8_mm.fp8_linear_forward_scaled(A, A, A[0], *[ONE] * 6), "bias has shape"),
        (lambda: fp8_mm.fp8_linear_backward_scaled(A, A, A, [1, 1], *[ONE] * 7), "3 entries"),
        (lambda: fp8_mm.fp8_linear_backward_scaled(A, A, A, [1, 1, 1], *[ONE] * 7), r"\[N, K\]"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()
