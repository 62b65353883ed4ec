"""A real model's weights and activations, outliers included, give the CPU's results on the GPU."""

import pytest
import torch

import jaxq
import torch_bridge
from tests import real_layers
from tests.bridge.support import assert_same, to_numpy
from tests.support import assert_product

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def layers():
    return real_layers.load()


@pytest.mark.parametrize("name", jaxq.format_names())
def test_quantizers(name, layers):
    for tensor in layers["11.mlp.down_proj"]:
        on_gpu, on_cpu = (torch_bridge.quantize(tensor.cuda(), name), torch_bridge.quantize(tensor, name))
        assert_same(on_gpu.codes, on_cpu.codes)
        assert_same(on_gpu.scales, on_cpu.scales)


@pytest.mark.parametrize("layer", real_layers.LAYERS)
@pytest.mark.parametrize(
    ("backend", "format", "tolerance"),
    [("mosaic", "fp8", 1e-3), ("mosaic", "fp8_row", 1e-3), ("triton", "fp8_row", 1e-5)],
)
def test_products(layer, backend, format, tolerance, layers):
    x, w = layers[layer]
    q, options = torch_bridge.quantize(w, format), {"act_format": format, "out_dtype": torch.float32}
    on_gpu = torch_bridge.linear(x.cuda(), q.to("cuda"), backend=backend, **options)
    assert_product(to_numpy(on_gpu), to_numpy(torch_bridge.linear(x, q, **options)), tolerance)


def test_fused_ops(layers):
    gate, up = (x @ w.T for x, w in (layers["11.mlp.gate_proj"], layers["11.mlp.up_proj"]))
    assert_same(torch_bridge.act_qdq(gate.cuda()), torch_bridge.act_qdq(gate))
    on_gpu, on_cpu = torch_bridge.swiglu_qdq(gate.cuda(), up.cuda()).cpu(), torch_bridge.swiglu_qdq(gate, up)
    assert (on_gpu == on_cpu).float().mean() > 0.999
