"""Tensors and assertions that several of the bridge's test files use."""

import numpy as np
import torch

from tests.support import assert_same_bits, rmsquant_inputs
from torch_bridge.runtime.dtypes import to_jax_dtype


def randn(*shape, device="cpu", dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def to_numpy(t):
    """By way of bytes, and not of the bridge."""
    flat = torch.empty(t.numel(), dtype=t.dtype).copy_(t.detach().resolve_neg().reshape(-1))
    return flat.view(torch.uint8).numpy().view(to_jax_dtype(t.dtype)).reshape(t.shape)


def from_numpy(a, device):
    flat = torch.tensor(np.ravel(a).view(np.uint8), device=device)
    return flat.view(getattr(torch, a.dtype.name)).reshape(a.shape)


def assert_same(got, want):
    assert_same_bits(*(to_numpy(each) if isinstance(each, torch.Tensor) else each for each in (got, want)))


def rmsquant_tensors(rows, device, width=2048):
    return [from_numpy(each, device) for each in rmsquant_inputs((rows, width))]
