"""`compat.nvfp4`, with the tensors and bounds of FastVideo, and its arithmetic restated in NumPy."""

import numpy as np
import pytest
import torch

from tests import oracle
from tests.bridge.support import assert_same, to_numpy
from torch_bridge.compat import nvfp4

HALF, BFLOAT = torch.float16, torch.bfloat16


def draw(shape, device, dtype=HALF):
    torch.manual_seed(42)
    return torch.randn(shape, device=device, dtype=dtype)


def cosine(a, b):
    return torch.cosine_similarity(a.flatten().float(), b.flatten().float(), 0).item()


@pytest.mark.parametrize(
    ("shape", "tile", "dtype"),
    [
        *(((128, 64), (128, 64), dtype) for dtype in (HALF, BFLOAT, torch.float32)),
        *(
            (shape, (min(shape[0], 128), min(shape[1], 128)), HALF)
            for shape in [(64, 64), (128, 128), (128, 256), (32, 64)]
        ),
        *(((256, 128), tile, HALF) for tile in [(64, 64), (128, 64), (64, 128), (128, 128)]),
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_tile_has_its_own_global_scale(shape, tile, dtype, device):
    x = draw(shape, device, dtype)
    rounded, copy = nvfp4.fake_quantize(x, *tile, dtype)
    tiles = [[to_numpy(each) for each in band.split(tile[1], 1)] for band in x.split(tile[0])]
    assert_same(
        rounded, np.block([[oracle.quantize(each, "nvfp4").values(each.dtype) for each in band] for band in tiles])
    )
    assert not torch.equal(rounded, x)
    assert_same(copy, x.float())
    assert copy.data_ptr() != x.data_ptr()


@pytest.mark.parametrize(("element", "least_cosine"), [("e2m1", 0.99), ("e4m3", 0.999)])
def test_zeros_ones_and_extremes(element, least_cosine, device):
    x = draw((128, 64), device)
    zeros, ones, small, large = (
        nvfp4.fake_quantize(each, 128, 64, element=element)[0]
        for each in (torch.zeros_like(x), torch.ones_like(x), x * 0.001, x * 100)
    )
    assert (zeros == 0).all()
    assert (ones == 1).all()
    assert min(cosine(small, x), cosine(large, x)) > least_cosine


def test_edge_tiles_and_leading_axes(device):
    x = draw((3, 7, 37), device)
    padded = torch.nn.functional.pad(x.flatten(0, 1), (0, 27, 0, 11))
    got, want = (nvfp4.fake_quantize(each, 16, 32, torch.float32)[0] for each in (x, padded))
    assert_same(got, want[:21, :37].reshape(x.shape))


def round_trip(x, layout=nvfp4.SfLayout.layout_128x4):
    factor = 2688 / x.float().abs().nan_to_num().max()
    packed, scales = nvfp4.nvfp4_quantize(x.view(-1, x.shape[-1]), factor, sfLayout=layout, do_shuffle=False)
    assert packed.dtype == scales.dtype == torch.uint8
    swizzled = layout is nvfp4.SfLayout.layout_128x4
    values = nvfp4.e2m1_and_ufp8sf_scale_to_float(packed, scales, 1 / factor, is_sf_swizzled_layout=swizzled)
    return values.view(x.shape), (1 / factor).item()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((128, 64), BFLOAT),
        ((256, 128), BFLOAT),
        ((2, 8, 128), BFLOAT),
        ((128, 64), HALF),
        ((1, 8, 256, 128), BFLOAT),
        ((3, 80), HALF),
    ],
    ids=str,
)
@pytest.mark.slow
def test_flashinfers_pair(shape, dtype, device):
    x = draw(shape, device, dtype)
    values, global_scale = round_trip(x)
    assert values.device.type == "cpu"
    assert_same(values, oracle.quantize(to_numpy(x), "nvfp4", scale=global_scale).exact)
    assert (values - x.cpu()).abs().max() < 10
    assert cosine(values, x.cpu()) > 0.5


def test_flashinfers_pair_on_zeros_and_in_the_linear_layout(device):
    x = draw((128, 64), device)
    assert (round_trip(torch.zeros_like(x))[0] == 0).all()
    assert_same(round_trip(x, nvfp4.SfLayout.layout_linear)[0], round_trip(x)[0])


def test_e8m0_scales():
    packed, scales = torch.full((1, 16), 0x21, dtype=torch.uint8), torch.tensor([[129]], dtype=torch.uint8)
    values = nvfp4.e2m1_and_ufp8sf_scale_to_float(packed, scales, torch.tensor([3.0]), 32, 0, False)
    assert values.tolist() == [[6, 12] * 16]


def test_refusals():
    with pytest.raises(ValueError, match="multiple of 16"):
        nvfp4.fake_quantize(torch.ones(4, 48), 4, 24)
    with pytest.raises(TypeError, match="float32"):
        nvfp4.nvfp4_quantize(torch.ones(4, 48), torch.ones(1))
