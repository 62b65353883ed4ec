"""`compat.wo_a_w8`."""

import gc
import types

import pytest
import torch

import jaxq
from tests import oracle
from tests.bridge.support import assert_same, randn, to_numpy
from tests.support import assert_product
from torch_bridge.compat import wo_a_w8


def widened(codes, exponents):
    scales = torch.exp2(exponents.float()).repeat_interleave(32, 1).repeat_interleave(32, 2)
    return (codes.float() * scales).bfloat16()


def once_quantized(device):
    generator = torch.Generator().manual_seed(0)
    codes = (60 * torch.randn(2, 1024, 4096, generator=generator)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return widened(codes, torch.randint(-14, -6, (2, 32, 128), generator=generator)).to(device)


def modules():
    stock = {"wo_a_bf16_small_batch": lambda x, w: "stock", "wo_a_bf16_small_batch_mxfp8": lambda x, w: "stock mxfp8"}
    return types.SimpleNamespace(**stock), types.SimpleNamespace(
        **stock, _wo_a_reduce=None, _quantize_partial=None, __name__="k"
    )


def test_a_twin_is_exact_or_absent(device):
    w = once_quantized(device)
    w[0, :32, :32] = 0
    codes, scales = wo_a_w8.make_twin(w)
    assert (codes.dtype, scales.dtype, scales[0, 0, 0]) == (torch.float8_e4m3fn, torch.uint8, 0)
    assert torch.equal(widened(codes, scales.int() - 127), w)
    assert wo_a_w8.make_twin(randn(2, 1024, 4096, device=device)) is None
    w[1, 5, 5] = torch.inf
    assert wo_a_w8.make_twin(w) is None


def test_views():
    w = torch.empty(4096, 4096, dtype=torch.bfloat16)
    view = wo_a_w8._wo_a_view(w)
    assert (view.shape, view.data_ptr()) == ((4, 1024, 4096), w.data_ptr())
    assert [wo_a_w8._wo_a_view(each) for each in (None, w[:100], w[:0], w.view(torch.float16))] == [None] * 4


def test_patched_kernels_use_a_twin_while_its_weight_lives(device):
    model, kernels = modules()
    wo_a_w8._patch_kernels(model, kernels)
    assert model.wo_a_bf16_small_batch is kernels.wo_a_bf16_small_batch
    w, x = once_quantized(device), randn(6, 3, 4096, device=device)[:, :2]
    assert model.wo_a_bf16_small_batch_mxfp8(x, w) == "stock mxfp8"
    assert wo_a_w8.register_twin(w)
    y = model.wo_a_bf16_small_batch(x, w)
    assert_product(to_numpy(y), to_numpy(torch.einsum("tgd,grd->tgr", x.double(), w.double())), 1e-5)
    codes, scales = model.wo_a_bf16_small_batch_mxfp8(x, w)
    want = oracle.quantize(to_numpy(y.flatten(1)), "mxfp8")
    assert_same(codes, want.codes)
    assert_same(scales, jaxq.swizzle_scales(want.scales.view("u1")))
    del w
    gc.collect()
    assert not wo_a_w8._twins


def test_a_refused_patch_changes_nothing():
    model, kernels = modules()
    model.wo_a_bf16_small_batch_mxfp8 = print
    before = dict(vars(model)), dict(vars(kernels))
    with pytest.raises(RuntimeError, match=r"is not k\.wo_a_bf16_small_batch_mxfp8"):
        wo_a_w8._patch_kernels(model, kernels)
    assert (vars(model), vars(kernels)) == before
    del kernels._wo_a_reduce
    with pytest.raises(RuntimeError, match="k has no _wo_a_reduce"):
        wo_a_w8._patch_kernels(model, kernels)
