"""Mosaic's packed product on activations other than bf16."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxq
from jaxq.ops.matmul import fp8_copy
from jaxq.ops.matmul.mosaic.packed.decode import Decoder
from tests import oracle
from tests.ops.matmul.support import operands, tolerance, uneven_weight
from tests.oracle import F16, F32
from tests.support import assert_product, exact_product, normal, on_a_gpu_but

pytestmark = pytest.mark.unoptimized

ROWS = [3, pytest.param(300, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("name", on_a_gpu_but(oracle.FORMATS, "mxfp4"))  # The interpreter decodes all alike.
def test_f16_rows(name, rows):
    x, w = normal((rows, 576), F16), uneven_weight(200, 576, name)
    assert_product(jaxq.linear(x, w, out_dtype=F32, backend="mosaic"), exact_product(x, w), 1e-5)


@pytest.mark.parametrize(("name", "code"), [("int4_1x32", -8), ("mxfp8", 448), ("mxfp8_e5m2", 57344)])
def test_f16_holds_the_farthest_code_under_the_largest_scale(name, code):
    headroom = Decoder(jaxq.get_format(name), F16).headroom
    assert abs(code) * 2**headroom <= 65504 < abs(code) * 2 ** (headroom + 1)


def with_falling_scales(name, octaves):
    """Random finite codes, in a row's first block under scales that are so far above those of its others."""
    w = jaxq.quantize(normal((32, 128)), name, backend="xla")
    exponents = np.where(np.arange(4) == 0, 100, 100 - octaves).astype(np.uint8)
    codes = np.random.default_rng(0).integers(0, 256, w.codes.shape, np.uint8)
    codes = codes if "fp4" in name else codes & 0xBF
    return dataclasses.replace(
        w, codes=codes.view(w.codes.dtype), scales=np.tile(exponents, (32, 1)).view(w.scales.dtype)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 128])
@pytest.mark.parametrize(("name", "octaves"), [("mxfp4", 22), ("mxfp8", 22), ("mxfp8_e5m2", 8)])
def test_f16_rows_see_small_blocks_exactly(name, octaves, rows):
    x, w = np.eye(128, dtype=F16)[-rows:], with_falling_scales(name, octaves)
    np.testing.assert_array_equal(jaxq.linear(x, w, out_dtype=F32, backend="mosaic"), exact_product(x, w))


@pytest.mark.slow
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(
    ("kind", "name"), [("fp8_row", "nvfp4"), ("fp8", "fp8_128x128"), ("mxfp8", "mxfp4"), ("nvfp4", "nvfp4")]
)
def test_quantized_rows(kind, name, rows):
    x, w = operands(rows, 40, 576, kind, name)
    assert_product(jaxq.linear(x, w, out_dtype=F32, backend="mosaic"), exact_product(x, w), 1e-5)


@pytest.mark.slow
def test_f16_and_fp8_rows_of_experts():
    x, w = normal((9, 192), F16), jaxq.quantize(normal((2, 40, 192), seed=1), "nvfp4")
    for rows in (x, jaxq.quantize(x, "fp8_row")):
        want = np.concatenate([exact_product(rows[:4], w[0]), exact_product(rows[4:], w[1])])
        assert_product(jaxq.grouped_linear(rows, w, np.int32([4, 5]), out_dtype=F32, backend="mosaic"), want, 1e-5)


def test_many_fp8_rows_take_an_exact_fp8_copy_of_mxfp4():
    w = with_falling_scales("mxfp4", 14)
    w.scales.view(np.uint8)[5, 2] = 255
    w.scales.view(np.uint8)[6:9, 1], w.codes[6:9, 16:32] = 127, 0x80  # Zeros, under a scale of 1.
    x = jaxq.QArray.from_parts(np.tile(np.eye(128), (fp8_copy.LEAST_ROWS // 128, 1)).astype(oracle.E4M3), 1.0, "fp8")
    product = jax.jit(lambda x, w: jaxq.linear(x, w, out_dtype=F32, backend="mosaic"))
    assert "dequantize" in {each.op for each in jaxq.explain(product, x, w).choices}
    np.testing.assert_array_equal(product(x, w), exact_product(x, w))


@pytest.mark.gpu
def test_many_fp8_rows_with_an_uneven_mxfp4_weight():
    (x, _), w = operands(1100, 1, 2880, "fp8_row"), uneven_weight(1000, 2880, "mxfp4")
    assert_product(jaxq.linear(x, w, out_dtype=F32), exact_product(x, w), tolerance("mosaic"))
