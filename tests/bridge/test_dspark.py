"""`compat.dspark`, with the tensors and tolerances of dsv41-offload."""

import numpy as np
import pytest
import torch

from tests import oracle
from tests.bridge.support import assert_same, randn, to_numpy
from tests.core.checkpoint import files
from tests.support import normal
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


WKV = "mtp.1.attn.wkv"


@pytest.fixture
def wkv():
    """Codes and scales with the official shapes and range."""
    exponents = np.random.default_rng(0).integers(116, 121, (16, 160), np.uint8)
    return {
        f"{WKV}.weight": oracle.cast(60 * normal((512, 5120), oracle.F32), oracle.E4M3),
        f"{WKV}.scale": exponents.view(files.E8M0),
    }


def load(tensors, folder, kind, device="cpu", **window):
    shards = dspark.OfficialShards(files.write_folder(folder, tensors, sharded=True))
    return dspark.load_dense(shards, WKV, torch.device(device), kind, dspark.LoadStats(), **window)


@pytest.fixture
def full_precision_cublas():
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    yield
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True


@pytest.mark.usefixtures("full_precision_cublas")
@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_dense(kind, wkv, device, tmp_path):
    dense, xq = load(wkv, tmp_path, kind, device), dspark.act_qdq(randn(5, 5120, device=device, seed=3))
    codes, scales = (each.astype(np.float64) for each in wkv.values())
    exact = (xq.cpu().double() @ torch.tensor(codes * np.kron(scales, np.ones((32, 32)))).T).float()
    for layer in (dense, dspark.NativeDense("twin", kind, dense.w, dense.sc, "triton")):
        got, want = layer(xq).cpu().float(), exact.bfloat16().float()
        assert (got - want).abs().max() <= torch.finfo(torch.bfloat16).eps * want.abs().max()
        assert (got == want).float().mean() > 0.97
        assert (layer(xq, out_f32=True).cpu() - exact).abs().max() <= 1e-5 * exact.abs().max()
    if kind == "fp8":
        assert torch.equal(load(wkv, tmp_path, kind, device, rows=(256, 512))(xq), dense(xq)[:, 256:])


def test_dense_refusals(wkv, tmp_path):
    with pytest.raises(ValueError, match="multiples of 32"):
        load(wkv, tmp_path, "fp8", rows=(16, 48))
    dense = load(wkv, tmp_path, "bf16", cols=(128, 256))
    with pytest.raises(ValueError, match=r"\[M, 128\]"):
        dense(randn(2, 5120))
    with pytest.raises(TypeError, match="uint8"):
        dspark.NativeDense("d", "fp8", dense.w, None)
    with pytest.raises(RuntimeError, match="reduced_precision"):
        dspark.NativeDense("d", "bf16", dense.w, None, "cublas")(randn(2, 128))
    wkv[f"{WKV}.weight"][3, 3] = np.nan
    for kind, error in (("fp8", RuntimeError), ("bf16", ValueError)):
        with pytest.raises(error, match="NaN code"):
            load(wkv, tmp_path, kind)
    wkv[f"{WKV}.scale"].view(np.uint8)[0, 0] = 0
    with pytest.raises(RuntimeError, match="0 or 255"):
        load(wkv, tmp_path, "fp8")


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
