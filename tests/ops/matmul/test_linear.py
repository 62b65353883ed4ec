"""`linear` against a float64 product of the dequantized operands."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq.ops.matmul.mosaic.packed import linear as packed
from jaxq.ops.matmul.mosaic.packed import tiles
from jaxq.runtime.device import HOPPER, device_for
from tests import oracle
from tests.ops.matmul.support import operands, tolerance
from tests.oracle import BF16, E4M3, E5M2, F16, F32
from tests.support import (
    KERNEL_BACKENDS,
    assert_product,
    assert_same_bits,
    assert_same_parts,
    exact_product,
    normal,
    on_a_gpu_but,
    swept_formats,
    whole_bytes,
)

pytestmark = pytest.mark.unoptimized


mosaic_on_a_gpu = pytest.mark.parametrize("backend", ["xla", "triton", pytest.param("mosaic", marks=pytest.mark.gpu)])


@pytest.fixture(params=["xla", "triton", "mosaic"])
def backend(request):
    return request.param


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 64, 128), (17, 9, 33), (130, 200, 300), (16, 48, 5120)])
def test_any_shape(shape, backend):
    x, w = operands(*shape)
    assert_product(jaxq.linear(x, w, out_dtype=F32, backend=backend), exact_product(x, w), tolerance(backend))


@pytest.mark.parametrize(
    ("x_format", "w_format", "out_dtype", "fast_accum"),
    [
        ("fp8_row", "fp8_row", BF16, False),
        ("fp8", "fp8_row", F16, True),
        ("fp8_row", "fp8", E4M3, False),
        ("fp8_e5m2", "fp8_e5m2", E5M2, True),
    ],
)
@pytest.mark.slow
def test_scales_bias_and_output_types(x_format, w_format, out_dtype, fast_accum, backend):
    x, w = operands(70, 144, 256, x_format, w_format)
    bias = normal(144) * BF16(8)
    got = jaxq.linear(x, w, bias, out_dtype=out_dtype, fast_accum=fast_accum, backend=backend)
    assert got.dtype == out_dtype
    assert_product(got, exact_product(x, w, bias), tolerance(backend, fast_accum))


@pytest.mark.gpu
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize(
    "shape",
    [(3, 7168, 2048), (64, 2112, 1024), (100, 24576, 512), (1001, 2112, 640), (2048, 4096, 1024), (4099, 4100, 1030)],
)
@pytest.mark.parametrize(("format", "out_dtype"), [("fp8", F32), ("fp8_row", BF16)])
def test_shapes_that_fill_the_gpu(shape, format, out_dtype, fast_accum):
    x, w = operands(*shape, format, format)
    bias = normal(shape[1], F32) if format == "fp8_row" else None
    want = exact_product(x, w, bias)
    for backend in KERNEL_BACKENDS:
        got = [jaxq.linear(x, w, bias, out_dtype=out_dtype, fast_accum=fast_accum, backend=backend) for _ in range(5)]
        assert_product(got[0], want, tolerance(backend, fast_accum))
        assert all(jnp.array_equal(each, got[0]) for each in got), "a result that moves is a race"


def test_e5m2_by_e4m3(backend):
    if backend == "mosaic" and jax.__version_info__ < (0, 11):
        pytest.skip("needs jax 0.11")
    x, w = operands(8, 32, 128, "fp8_e5m2")
    assert_product(jaxq.linear(x, w, out_dtype=F32, backend=backend), exact_product(x, w), tolerance(backend))


def test_activations_are_quantized_on_the_way_in(backend):
    x, (_, w) = normal((2, 5, 128)), operands(1, 32, 128)
    got = jaxq.linear(x, w, act_format="fp8", act_scale=0.02, backend=backend)
    assert got.dtype == BF16
    assert_product(got, exact_product(oracle.quantize(x, "fp8", scale=0.02).exact, w), tolerance(backend))


@mosaic_on_a_gpu
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_unquantized_activations(dtype, backend):
    x, (_, w) = normal((3, 7, 200), dtype), operands(1, 40, 200, w_format="fp8_row")
    assert_product(jaxq.linear(x, w, out_dtype=F32, backend=backend), exact_product(x, w), 1e-5)


@swept_formats("fp8_row", "fp8_128x128", "mxfp4", "nvfp4")
def test_every_weight_format(name, backend):
    is_slow = (backend, jax.default_backend()) == ("mosaic", "cpu")
    for m, n, k in ((3, 33, 576),) if is_slow else ((3, 33, 5120), (70, 130, whole_bytes(name, 202))):
        x, (_, w), bias = normal((m, k)), operands(1, n, k, w_format=name), normal(n)
        assert_product(jaxq.linear(x, w, bias, out_dtype=F32, backend=backend), exact_product(x, w, bias), 1e-5)


@pytest.mark.parametrize("name", ["fp8_row", "fp8_128x128", "mxfp8_e5m2", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("rows", [8, pytest.param(128, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=pytest.mark.gpu)])
def test_every_code_and_scale_is_decoded_exactly(name, rows, dtype, backend):
    """Each row of w holds one code under one scale, and each row of x picks one of its columns."""
    if jax.default_backend() == "cpu" and backend != "triton":
        pytest.skip("takes too long in this interpreter, or is the dequantizer's own test")
    format = jaxq.get_format(name)
    stored = np.exp2(np.arange(-4, 4, dtype=F32)) if format.scale_dtype == F32 else np.arange(256, dtype=np.uint8)
    if jax.default_backend() == "cpu":  # It flushes subnormals.
        stored = stored[[0, 3]] if format.scale_dtype == F32 else stored[[40, 100, 127, 255]]
    codes = np.tile(np.arange(256, dtype=np.uint8), len(stored))[:, None].repeat(128 // format.codes_per_byte, 1)
    scales = stored.repeat(256 // format.block[0])[:, None].repeat(128 // (format.block[1] or 128), 1)
    w = jaxq.QArray.from_parts(codes.view(format.codes_dtype), scales.view(format.scale_dtype), format)
    got = np.asarray(jaxq.linear(np.eye(rows, 128, dtype=dtype), w, out_dtype=F32, backend=backend)).T
    with np.errstate(invalid="ignore", over="ignore"):
        want = oracle.decode(w)
        is_finite = np.isfinite(want.astype(BF16)).all(1)
    assert not np.isfinite(got[~np.isfinite(want).all(1)]).any()
    is_normal = is_finite & ((want == 0) | (np.abs(want) >= 2.0**-126)).all(1)
    np.testing.assert_array_equal(got[is_normal], want[is_normal, :rows])


@pytest.mark.gpu
@pytest.mark.parametrize("row", tiles.read_table(), ids=lambda row: "x".join(list(row.values())[:4]))
def test_every_tile(row):
    tile, device = tiles.tile_of(row), dataclasses.replace(device_for(), sm_count=4)  # So that each SM has several.
    if device.capability != HOPPER:
        pytest.skip("needs a Hopper GPU")
    m, n, k = 2 * tile.m - 3, 5 * tile.n - 6, 5 * tile.k - 64
    for name in (name for name, time in list(row.items())[4:] if time):
        x, w = operands(m, n, k, "fp8_1x128", "fp8_128x128" if name == "blocks" else name)
        x, bias = x if name == "blocks" else normal((m, k)), normal(n)
        product = functools.partial(packed.linear, out_dtype=BF16, fast_accum=False, device=device, tile=tile)
        assert_product(
            jax.jit(product)(x, w, bias, None), exact_product(x, w, bias), 1e-3 if name == "blocks" else 1e-5
        )


@pytest.mark.parametrize(
    ("shape", "name", "dtype"),
    [
        ((33, 70, 2624), "nvfp4", BF16),
        pytest.param((64, 1281, 8256), "fp8_128x128", F16, marks=pytest.mark.gpu),
        pytest.param((130, 9000, 10304), "mxfp4", F32, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_long_sum_in_parts(shape, name, dtype):
    (x, w), bias = operands(*shape, "fp8_row", name), normal(shape[1])
    got = jaxq.linear(x, w, bias, out_dtype=dtype, backend="mosaic")
    assert_product(got, exact_product(x, w, bias), 1e-5)
    assert_same_bits(jaxq.linear(x, w[:128], bias[:128], out_dtype=dtype, backend="mosaic"), got[:, :128])


@pytest.mark.gpu
@pytest.mark.large
def test_a_weight_of_several_gibibytes():
    (_, first), (_, last), x = (
        operands(1, 64, 8192, w_format="nvfp4"),
        operands(64, 64, 8192, w_format="nvfp4"),
        normal((2, 8192)),
    )
    last = dataclasses.replace(last, codes=~last.codes)
    for gibibytes in (5, 3):
        codes, scales = (
            jnp.concatenate([jnp.tile(a, (gibibytes * 2**12 - 1, 1)), b])
            for a, b in ((first.codes, last.codes), (first.scales, last.scales))
        )
        w = dataclasses.replace(last, codes=codes, scales=scales)
        for backend in KERNEL_BACKENDS:
            assert_product(jaxq.linear(x, w, out_dtype=F32, backend=backend)[:, -64:], exact_product(x, last), 1e-5)
        del w, codes, scales


@pytest.mark.parametrize("rows", [3, pytest.param(300, marks=pytest.mark.gpu)])
def test_f32_block_scales_of_any_size(rows, backend):
    x, (_, w) = normal((rows, 640)), operands(1, 8, 640, w_format="fp8_1x128")
    w = dataclasses.replace(w, scales=w.scales * np.array([[1e-20, 0, 1e20, 3e19, 1e-3]], F32))
    assert_product(jaxq.linear(x, w, out_dtype=F32, backend=backend), exact_product(x, w), 1e-5)


def test_blocks_that_triton_cannot_pair_are_refused():
    narrow, wide = (
        dataclasses.replace(jaxq.get_format(name), block=(1, width))
        for name, width in (("fp8_1x128", 32), ("mxfp8", 64))
    )
    with pytest.raises(ValueError, match="at least as wide"):
        jaxq.linear(*operands(4, 8, 128, narrow, wide), backend="triton")


@mosaic_on_a_gpu
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (F32, "nvfp4"),
        (F32, "fp8"),
        (F16, "mxfp4"),
        ("nvfp4", "nvfp4"),
        ("mxfp8", "fp8_128x128"),
        ("fp8_1x128", "fp8_1x128"),
        ("fp8", "mxfp4"),
    ],
)
@pytest.mark.slow
def test_every_kind_of_activation(kind, name, backend):
    x, w = operands(5, 40, 576, kind if isinstance(kind, str) else "fp8", name)
    x = x if isinstance(kind, str) else normal((2, 5, 576), kind)
    assert_product(jaxq.linear(x, w, out_dtype=F32, backend=backend), exact_product(x, w), 1e-5)


@pytest.mark.unoptimized
@pytest.mark.slow
def test_mosaic_pads_k_and_takes_f32_rows_in_parts():
    x, (_, w), bias = normal((3, 70), F32), operands(1, 8, 70, w_format="mxfp4"), normal(8)
    assert_product(jaxq.linear(x, w, bias, backend="mosaic"), exact_product(x, w, bias), 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int4_1x32", "int4_1x128", "mxfp6", "mxfp6_e3m2", "nvfp4_16x16"])
@pytest.mark.parametrize(("rows", "dtype"), [(13, BF16), (29, F16), (100, BF16), (1100, BF16)])
def test_random_codes_under_uneven_scales(name, rows, dtype):
    w = jaxq.quantize(normal((528, 1088), F32) * np.geomspace(0.01, 1, 1088, dtype=F32)[None], name)
    w = dataclasses.replace(w, codes=np.random.default_rng(0).integers(0, 256, w.codes.shape, np.uint8))
    if "int4" in name and dtype == F16:  # As GPTQ's files have them.
        w = dataclasses.replace(w, scales=w.scales.astype(F16), format=dataclasses.replace(w.format, scale_dtype=F16))
    x = normal((rows, 1088), dtype)
    assert_product(jaxq.linear(x, w, out_dtype=F32, backend="mosaic"), exact_product(x, w), 1e-5)


def test_a_floating_point_weight():
    x, w = normal((3, 5120), F32), normal((33, 5120), seed=1)
    assert_product(jaxq.linear(x, w), exact_product(x, w), 1e-5)


@pytest.mark.parametrize(
    "shape",
    [
        (70, 192, 576),
        *(
            pytest.param(shape, marks=pytest.mark.gpu)
            for shape in [(1, 2880, 2880), (1001, 2112, 640), (4096, 4096, 1024)]
        ),
    ],
)
def test_fp8_in_blocks(shape, backend):
    m, n, k = shape
    magnitudes = np.exp2(np.arange(k, dtype=F32) // 128 % 3)[None]
    x, w = (
        normal((rows, k), F32, rows) * magnitudes * np.linspace(0.5, 2, rows, dtype=F32)[:, None] for rows in (m, n)
    )
    x, w, bias = jaxq.quantize(x, "fp8_1x128"), jaxq.quantize(w, "fp8_128x128"), normal(n)
    assert_product(
        jaxq.linear(x, w, bias, out_dtype=F32, backend=backend), exact_product(x, w, bias), tolerance(backend)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8_row", "fp8_128x128", "fp8_32x32", "mxfp4", "nvfp4", "int4_1x32"])
@pytest.mark.parametrize("rows", [1, 16, 64, 300])
@pytest.mark.parametrize("backend", ["triton", "mosaic"])
def test_a_slice_of_a_large_weight_gives_the_same_bits(name, rows, backend):
    x, (_, w) = normal((rows, 2880)), operands(1, 9216, 2880, w_format=name)
    height = w.format.block[0]
    part = dataclasses.replace(w, codes=w.codes[256:512], scales=w.scales[256 // height : 512 // height])
    whole, again = (jaxq.linear(x, w, out_dtype=F32, backend=backend) for _ in range(2))
    assert_same_bits(again, whole)
    assert_product(whole, exact_product(x, w), 1e-5)
    assert_same_bits(jaxq.linear(x, part, out_dtype=F32, backend=backend), whole[:, 256:512])


@pytest.mark.parametrize("name", on_a_gpu_but(["fp8", "fp8_32x32", "nvfp4"], "fp8", "nvfp4"))
@pytest.mark.slow
def test_batched(name, backend):
    x, w = normal((5, 3, 192)), jaxq.quantize(normal((3, 40, 192), seed=1), name)
    want = np.einsum("tgd,grd->tgr", x.astype(np.float64), oracle.decode(w))
    got = jaxq.batched_linear(x, w, backend=backend)
    assert_product(got, want, 1e-5)
    assert_same_parts(
        jaxq.batched_linear(x, w, out_format="mxfp8", backend=backend), oracle.quantize(got.reshape(5, 120), "mxfp8")
    )


@mosaic_on_a_gpu
def test_lossless_twin(backend):
    w = normal((2, 64, 96))
    rounded = oracle.quantize(w, "fp8_32x32").values(BF16)
    q, exact = jaxq.lossless_twin(rounded, backend=backend)
    assert exact
    np.testing.assert_array_equal(oracle.decode(q), rounded)
    for inexact in (w, np.full_like(w, np.nan), np.full_like(w, 2.0**-127 * 1.03)):
        assert not jaxq.lossless_twin(inexact, backend=backend)[1]


@pytest.mark.slow
def test_packed_weights_under_vmap_and_with_fp8_output(backend):
    x, w = normal((2, 3, 64)), jaxq.quantize(normal((2, 8, 64), seed=1), "nvfp4")
    product = functools.partial(jaxq.linear, out_dtype=E4M3, backend=backend)
    got = jax.vmap(product, (0, jaxq.QArray(0, 0, None, w.format, w.source_dtype)))(x, w)
    assert_product(got, np.einsum("bmk,bnk->bmn", x.astype(np.float64), oracle.decode(w)), 1e-5)


def test_fp8_output_saturates_and_keeps_nan(backend):
    x = jaxq.QArray.from_parts(np.array([[8] * 128, [-8] * 128, [np.nan] * 128], E4M3), 1.0, "fp8")
    w = jaxq.QArray.from_parts(np.ones((16, 128), E4M3), 1.0, "fp8")
    got = np.asarray(jaxq.linear(x, w, out_dtype=E4M3, backend=backend)).astype(F32)
    np.testing.assert_array_equal(got, np.repeat([[448], [-448], [np.nan]], 16, 1))


@pytest.mark.parametrize(("fast_accum", "least"), [(False, 510), pytest.param(True, 256, marks=pytest.mark.gpu)])
def test_small_terms_survive_a_long_sum(fast_accum, least, backend):
    """Hopper's accumulator drops them beside the first, 256, until it is emptied into f32."""
    v = jaxq.QArray.from_parts(np.array([[16] + [0.125] * 16383], E4M3), 1.0, "fp8")
    assert least <= jaxq.linear(v, v, out_dtype=F32, fast_accum=fast_accum, backend=backend).item() <= 511.984375


@pytest.mark.parametrize("shape", [(0, 4, 8), (3, 0, 8), (3, 4, 0)])
def test_empty(shape, backend):
    bias = normal(shape[1])
    got = jaxq.linear(*operands(*shape), bias, backend=backend)
    np.testing.assert_array_equal(got, np.broadcast_to(bias, shape[:2]))
