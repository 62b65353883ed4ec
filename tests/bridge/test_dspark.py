"""`compat.dspark`, with the tensors and tolerances of dsv41-offload."""

import os

import numpy as np
import pytest
import torch

from tests import oracle
from tests.bridge.support import assert_same, from_numpy, randn, to_numpy
from tests.checkpoint import files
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


def make_wkv():
    """Codes and scales with the official shapes and range."""
    exponents = np.random.default_rng(0).integers(116, 121, (16, 160), np.uint8)
    return {
        f"{WKV}.weight": oracle.cast(60 * normal((512, 5120), oracle.F32), oracle.E4M3),
        f"{WKV}.scale": exponents.view(files.E8M0),
    }


def load(tensors, folder, kind, **window):
    shards = dspark.OfficialShards(files.write_folder(folder, tensors, sharded=True))
    return dspark.load_dense(shards, WKV, "cpu", kind, dspark.LoadStats(), **window)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """The official ones if NATIVE_1017_ROOT names their folder, and else a few tensors of their shapes and range."""
    if root := os.environ.get("NATIVE_1017_ROOT"):
        return dspark.OfficialShards(root)
    random, tensors = np.random.default_rng(0), make_wkv()
    for number in range(6):
        for name, (n, k) in (("w1", (2304, 5120)), ("w3", (2304, 5120)), ("w2", (5120, 2304))):
            stem = f"mtp.2.ffn.experts.{number}.{name}"
            tensors[f"{stem}.weight"] = random.integers(-128, 128, (n, k // 2), np.int8)
            tensors[f"{stem}.scale"] = random.integers(118, 123, (n, k // 32), np.uint8).view(files.E8M0)
    return dspark.OfficialShards(files.write_folder(tmp_path_factory.mktemp("shards"), tensors, sharded=True))


@pytest.fixture
def cublas_may_sum_in_bf16(request):
    settings = torch.backends.cuda.matmul
    before, settings.allow_bf16_reduced_precision_reduction = (
        settings.allow_bf16_reduced_precision_reduction,
        request.param,
    )
    yield
    settings.allow_bf16_reduced_precision_reduction = before


@pytest.mark.parametrize(
    ("kind", "cublas_may_sum_in_bf16"),
    [("fp8", True), ("bf16", True), ("bf16", False)],
    indirect=["cublas_may_sum_in_bf16"],
)
def test_dense(kind, cublas_may_sum_in_bf16, shards, device):
    dense = dspark.load_dense(shards, WKV, device, kind, dspark.LoadStats())
    xq = dspark.act_qdq(randn(5, 5120, device=device, seed=3))
    codes = shards.get(f"{WKV}.weight").numpy().view(oracle.E4M3).astype(np.float64)
    scales = np.exp2(shards.get(f"{WKV}.scale").numpy() - 127.0)
    exact = (xq.cpu().double() @ torch.tensor(codes * np.kron(scales, np.ones((32, 32)))).T).float()
    for layer in (dense, dspark.NativeDense("twin", kind, dense.w, dense.sc, "triton")):
        got, want = layer(xq).cpu().float(), exact.bfloat16().float()
        assert (got - want).abs().max() <= torch.finfo(torch.bfloat16).eps * want.abs().max()
        assert (got == want).float().mean() > 0.97
        assert (layer(xq, out_f32=True).cpu() - exact).abs().max() <= 1e-5 * exact.abs().max()
    if kind == "fp8":
        part = dspark.load_dense(shards, WKV, device, kind, dspark.LoadStats(), rows=(256, 512))
        assert torch.equal(part(xq), dense(xq)[:, 256:])


def times_fp4(x, shards, name):
    """In float64, block by block."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
    pairs = torch.cartesian_prod(values, values).flip(1)  # For each byte, its low nibble's value first.
    w = torch.nn.functional.embedding(shards.get(f"{name}.weight").int(), pairs).view(-1, len(x) // 32, 32)
    scales = torch.exp2(shards.get(f"{name}.scale").double() - 127)
    return (torch.einsum("nbk,bk->nb", w, torch.tensor(x.astype(np.float64)).view(-1, 32)) * scales).sum(1).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["packed", "expanded"])
def test_expert_slots_on_two_ranks(kind, shards, device):
    stats = dspark.LoadStats()
    banks = dspark.load_expert_banks(
        shards, 2, [(0, device), (1, device)], 2, kind, stats, verify_sample=2, n_experts=6
    )
    assert (stats.tensors, stats.verified_full + stats.verified_sample) == (36, 12 if kind == "packed" else 4)
    xq, ids = oracle.act_qdq(normal((2, 5120)) * oracle.BF16(0.7)), torch.tensor([[0, 5, 3], [2, 0, 4]])
    rw = torch.rand(2, 3, generator=torch.Generator().manual_seed(4))
    halves = torch.empty(2, 6, 1152, dtype=torch.bfloat16, device=device)
    inputs = from_numpy(xq, device), ids.to(device), rw.to(device)
    full = sum(banks[rank].forward_slots(*inputs, h=halves[rank]) for rank in (0, 1)).cpu().numpy()
    for (token, slot), number in np.ndenumerate(ids):
        stem = f"mtp.2.ffn.experts.{number}"
        gate, up = (times_fp4(xq[token], shards, f"{stem}.{name}").astype(oracle.BF16)[None] for name in ("w1", "w3"))
        hidden = oracle.swiglu_qdq(gate, up, rw[token, slot].numpy()[None], 10)[0]
        assert (to_numpy(halves[:, 3 * token + slot].flatten()) == hidden).mean() > 0.995
        want = times_fp4(hidden, shards, f"{stem}.w2")
        assert np.linalg.norm(full[token, slot] - want) < 5e-3 * np.linalg.norm(want)
    with pytest.raises(ValueError, match="out is"):
        banks[0].forward_slots(*inputs, out=halves)
    with pytest.raises(ValueError, match="multiples of 64"):
        dspark.load_expert_banks(shards, 2, [(0, device)], 8, kind, stats)


def test_the_official_combine(device):
    parts, shared = 100 * randn(2, 3, 8, dtype=torch.float32), randn(2, 8, dtype=torch.float32, seed=1)
    ids = torch.tensor([[7, 1, 4], [0, 9, 2]])
    first, second, third = parts.bfloat16().float().take_along_dim(ids.argsort()[..., None], 1).unbind(1)
    got = dspark.moe_combine_official(parts.to(device), shared.to(device), ids.to(device))
    assert_same(got, (first + second + third + shared.bfloat16().float()).bfloat16())


def test_markov_logits_and_hot_rows(device):
    w1, w2 = (0.05 * randn(rows, 256, device=device, seed=rows) for rows in (1000, 300))
    base, prev = 4 * randn(3, 300, device=device, dtype=torch.float32), torch.tensor([5, 999, 17], device=device)
    got, want = dspark.markov_logits_fp32(base, prev, w1, w2), base.double() + w1[prev].double() @ w2.double().T
    assert (got - want).abs().max() <= 1e-5 * want.abs().max()
    rows = dspark.MarkovRowsFP32(w1, w2, [17, 17, -1, 5, 3], rows=2)
    assert (rows.rows, rows.slot_of_token[[17, 5, 3]].tolist(), rows.nbytes()) == (2, [0, 1, -1], 4 * 1600)
    assert_same(dspark.markov_logits_fp32(base, prev, w1, w2, rows), got)
    with pytest.raises(ValueError, match="float32"):
        dspark.markov_logits_fp32(base.half(), prev, w1, w2)


def test_dense_refusals(tmp_path):
    wkv = make_wkv()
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
