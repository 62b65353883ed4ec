"""`rmsquant`, with the tensors and tolerances of the CUDA extension that it replaces."""

import pytest
import torch

import torch_bridge

WIDTH = 2048


def arguments(rows, device, magnitude=1):
    torch.manual_seed(51)
    with torch.device(device):
        x, weight = (magnitude * torch.randn(rows, WIDTH)).bfloat16(), torch.randn(WIDTH).bfloat16()
        permutation, signs = torch.randperm(WIDTH).int(), (2 * torch.randint(0, 2, (WIDTH,)) - 1).char()
    return x, weight, permutation, signs, torch.linspace(-0.065, 0.065, 15, device=device)


def in_eager_torch(x, weight, permutation, signs, bounds):
    x = x.float()
    normed = x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * weight.float()
    norms = torch.linalg.vector_norm(normed, dim=1)
    rotated = (normed / (norms[:, None] + 1e-8)).index_select(1, permutation) * signs
    for level in range(11):
        low, high = rotated.unflatten(1, (-1, 2, 2**level)).unbind(2)
        rotated = torch.cat([low + high, low - high], 2).flatten(1)
    even, odd = torch.bucketize(rotated / WIDTH**0.5, bounds).unflatten(1, (-1, 2)).unbind(2)
    return (even + 16 * odd).byte(), norms


@pytest.mark.parametrize("rows", [0, 1, 2, 8, 32])
@pytest.mark.parametrize("magnitude", [0, 1e-9, 1, 100])
def test_codes_and_norms(rows, magnitude, device):
    inputs = arguments(rows, device, magnitude)
    (packed, norms), (want_packed, want_norms) = torch_bridge.rmsquant(*inputs), in_eager_torch(*inputs)
    torch.testing.assert_close(norms, want_norms, rtol=2e-6, atol=1e-9)
    assert norms.isfinite().all()
    assert (packed.shape, packed.dtype) == (want_packed.shape, torch.uint8)
    assert rows == 0 or (packed != want_packed).sum() < 0.001 * packed.numel()


def test_refusals(device):
    x, weight, permutation, *rest = arguments(2, device)
    with pytest.raises(RuntimeError, match="BF16"):
        torch_bridge.rmsquant(x.float(), weight, permutation, *rest)
    with pytest.raises(RuntimeError, match="positive"):
        torch_bridge.rmsquant(x, weight, permutation, *rest, rms_eps=0)
    with pytest.raises(RuntimeError, match="permutation"):
        torch_bridge.rmsquant(x, weight, permutation.long(), *rest)
