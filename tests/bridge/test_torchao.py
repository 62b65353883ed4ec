"""The MX rules and the 128x4 layout, bit for bit against torchao."""

import dataclasses

import pytest
import torch

import jaxq
from tests.bridge.support import assert_same, randn, to_numpy

mx_tensor = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
mx_utils = pytest.importorskip("torchao.prototype.mx_formats.utils")

ELEMENTS = {"mxfp8": torch.float8_e4m3fn, "mxfp8_e5m2": torch.float8_e5m2, "mxfp4": torch.float4_e2m1fn_x2}


@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "even"])
@pytest.mark.parametrize("name", ELEMENTS)
@pytest.mark.slow
def test_mx_rules(name, rule, backend):
    # Away from scale byte 0, whose blocks torchao mis-scales.
    x = (randn(256, 256, dtype=torch.float32) * torch.logspace(-25, 25, 256)[:, None]).bfloat16()
    scales, codes = mx_tensor.to_mx(x, ELEMENTS[name], 32, mx_tensor.ScaleCalculationMode[rule.upper()])
    q = jaxq.quantize(to_numpy(x), dataclasses.replace(jaxq.get_format(name), rule=rule), backend=backend)
    assert_same(q.scales, scales)
    assert_same(q.codes, codes)


def test_scale_layout():
    scales = torch.randint(255, (200, 9), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert_same(jaxq.swizzle_scales(scales.numpy()), mx_utils.to_blocked(scales).flatten())
