"""Programs compile for cards that no test has run on."""

import functools
from unittest import mock

import jax
import pytest

import jaxq
from jaxq.ops.quantize import reference
from jaxq.runtime.device import Device
from jaxq.runtime.dispatch import Target
from tests.h100.compiler import compile_for_h100, quantized
from tests.oracle import BF16
from tests.support import run_python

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


def mosaic_ptx_for_a_b200():
    """Mosaic asks a card that is present for its generation."""
    target = Target("fake_quantize", "mosaic", Device("B200", (10, 0)))
    kernel = functools.partial(target.run, reference.fake_quantize, format=jaxq.get_format("mxfp8"), dtype=X.dtype)
    with mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", return_value=(10, 0)):
        compiled = compile_for_h100(kernel, X, None, None, card="NVIDIA B200", major=10)
    return compiled.ptx["jaxq_fake_quantize_mxfp8_mosaic_gpu_kernel"]


def test_the_memory_bound_kernels_in_mosaic():
    """In a fresh process, since Mosaic assembles all kernels for the generation of its first."""
    assert ".target sm_100" in run_python(f"from {__name__} import mosaic_ptx_for_a_b200 as ptx; print(ptx())")


@pytest.mark.parametrize("capability", [(8, 9), (12, 0)])
def test_mosaic_is_refused_where_it_does_not_compile(capability):
    assert Device("this card", capability).cannot_run_mosaic_simt() == "cannot compile for this card"
