"""Programs compile for cards that no test has run on."""

import functools

import jax
import pytest

import jaxq
from tests.h100.compiler import compile_for_h100
from tests.h100.test_compile import quantized
from tests.oracle import BF16

pytest.importorskip("jax_plugins.xla_cuda13")

X = jax.ShapeDtypeStruct((300, 2048), BF16)


@pytest.mark.parametrize(
    ("x_format", "w_format", "sign"),
    [
        ("mxfp8", "mxfp8", "kind::mxf8f6f4.block_scale"),
        ("mxfp8", "mxfp4", "kind::mxf8f6f4.block_scale"),
        ("mxfp4", "mxfp4", "kind::mxf4.block_scale"),
        ("nvfp4", "nvfp4", "kind::mxf4nvf4.block_scale" if jax.__version_info__ >= (0, 12, 1) else "bf16.bf16"),
    ],
)
def test_a_b200_multiplies_blocks_on_its_tensor_cores(x_format, w_format, sign):
    product = functools.partial(jaxq.linear, act_format=x_format)
    compiled = compile_for_h100(product, X, quantized((1024, 2048), w_format), card="NVIDIA B200", major=10)
    assert sign in compiled.all_ptx


def test_an_h20_gets_hoppers_kernels():
    product = functools.partial(jaxq.linear, act_format="fp8_row")
    compiled = compile_for_h100(product, X, quantized((1024, 2048), "fp8_row"), card="NVIDIA H20")
    assert "wgmma" in compiled.all_ptx
    assert any("quantize" in name for name in compiled.ptx)
