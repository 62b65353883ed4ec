"""`compat.dspark`, with the tensors and tolerances of dsv41-offload."""

import pytest
import torch

from tests import oracle
from tests.bridge.support import assert_same, randn, to_numpy
from torch_bridge.compat import dspark


def test_act_qdq_bit_for_bit(device):
    x = (randn(9, 640, dtype=torch.float32) * torch.logspace(-7, 4, 640)).bfloat16()
    x[0, :32], x[1, 32:64], x[2, 64:96] = 0, 448, -14
    x[3] *= 1e-30
    out = torch.empty_like(x, device=device)
    assert dspark.act_qdq(x.to(device), out) is out
    assert_same(out, oracle.act_qdq(to_numpy(x)))


def test_swiglu_qdq(device):
    generator = torch.Generator().manual_seed(8)
    g, u = (6 * torch.randn(4, 3, 1152, generator=generator) for _ in range(2))
    rw = torch.rand(4, 3, generator=generator)
    gate, up = g.bfloat16().float().clamp(max=10), u.bfloat16().float().clamp(-10, 10)
    hidden = (rw[..., None] * (torch.nn.functional.silu(gate) * up)).bfloat16().flatten(0, 1)
    got = dspark.swiglu_qdq(g.to(device), u.to(device), rw.to(device))
    assert (to_numpy(got) == oracle.act_qdq(to_numpy(hidden))).mean() > 0.999


G = torch.ones(2, 3, 128)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dspark.act_qdq(G), TypeError, "bfloat16"),
        (lambda: dspark.act_qdq(G[..., :48].bfloat16()), ValueError, "multiple of 32"),
        (lambda: dspark.act_qdq(G.bfloat16(), out=G), ValueError, "out is"),
        (lambda: dspark.swiglu_qdq(G, G[:1], torch.ones(2, 3)), ValueError, "twice"),
        (lambda: dspark.swiglu_qdq(G, G, torch.ones(3, 2).T), ValueError, "contiguous"),
        (lambda: dspark.swiglu_qdq(*[torch.ones(2, 3, 32)] * 2, torch.ones(2, 3)), ValueError, "multiple of 64"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
