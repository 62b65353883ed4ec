"""`grouped_linear` against a float64 product for each expert."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.oracle import BF16, E4M3, F16, F32
from tests.support import assert_product, assert_same_bits, exact_product, exactly_summable, normal, on_a_gpu_but

pytestmark = pytest.mark.unoptimized


@pytest.fixture(params=["xla", "triton", "mosaic"])
def backend(request):
    return request.param


def bank(experts, n, k, name):
    """Experts of unlike magnitudes, each with its own global scale."""
    w = normal((experts, n, k), F32, seed=1) * np.arange(1, experts + 1, dtype=F32)[:, None, None]
    return w.astype(BF16) if name == "bf16" else jax.vmap(functools.partial(jaxq.quantize, format=name))(w)


def exact(x, w, sizes, bias=None):
    x, w = (oracle.decode(each) if isinstance(each, jaxq.QArray) else each for each in (x, w))
    y, ends = np.zeros((len(x), w.shape[1])), np.cumsum(sizes)
    for e, (size, end) in enumerate(zip(sizes, ends, strict=True)):
        y[end - size : end] = exact_product(x[end - size : end], w[e], None if bias is None else bias[e])
    return y


@pytest.mark.parametrize(
    "sizes",
    [
        [0, 19, 0, 3],
        *(
            pytest.param(sizes, marks=pytest.mark.gpu)
            for sizes in ([1, 0, 2, 1], [40, 33, 0, 50], [90, 60, 129, 1], [0, 1000, 0, 0], [300, 257, 256, 511])
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "name", on_a_gpu_but(["bf16", "fp8_128x128", "mxfp4", "nvfp4", "blocks"], "bf16", "mxfp4", "blocks")
)
@pytest.mark.slow
def test_every_format(name, sizes, backend):
    n = 72 if len(sizes) == 4 and sizes[1] == 19 else 456
    x, w, bias = (
        normal((sum(sizes) + 2, 192)),
        bank(4, n, 192, "fp8_128x128" if name == "blocks" else name),
        normal((4, n)),
    )
    x[-2:] = np.nan  # They have no expert.
    x = jaxq.quantize(x, "fp8_1x128") if name == "blocks" else x
    got = jaxq.grouped_linear(x, w, np.array(sizes), bias, out_dtype=F32, backend=backend)
    assert_product(got, exact(x, w, sizes, bias), 1e-3 if name == "blocks" else 1e-5)
    assert not got[-2:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("out_dtype", [BF16, F32])
@pytest.mark.parametrize("sizes", [[300, 257, 0, 711], [128, 90, 64, 1], [1500]], ids=str)
def test_block_fp8_with_no_bias_stores_whole_and_partial_tiles(sizes, out_dtype):
    x, w = jaxq.quantize(normal((sum(sizes) + 70, 384)), "fp8_1x128"), bank(len(sizes), 4544, 384, "fp8_128x128")
    assert_product(jaxq.grouped_linear(x, w, np.array(sizes), out_dtype=out_dtype), exact(x, w, sizes), 1e-3)
    assert_product(jaxq.linear(x, w[0], out_dtype=out_dtype), exact_product(x, w[0]), 1e-3)


def leave_nan_in_freed_memory(*shapes):
    jax.block_until_ready([jnp.full(shape, np.nan, F32) for shape in shapes for _ in range(16)])


@pytest.mark.parametrize("backend", ["xla", "triton", pytest.param("mosaic", marks=pytest.mark.gpu)])
def test_a_spare_row_is_zero_whatever_its_memory_held(backend):
    x, w = np.ones((4, 192), BF16), jaxq.quantize(np.ones((3, 72, 192), F32), "mxfp4")
    x[3] = np.nan
    for _ in range(2):
        leave_nan_in_freed_memory((4, 72))
        y = jaxq.grouped_linear(x, w, np.array([2, 0, 1]), out_dtype=F32, backend=backend)
        np.testing.assert_array_equal(y, np.repeat([[192], [192], [192], [0]], 72, 1))


@jax.jit
def both_passes(x, w, g):
    y, pull_back = jax.vjp(lambda x, w: jaxq.grouped_linear(x, w, np.array([2, 0, 1]), act_format="mxfp8"), x, w)
    dx, dw = pull_back(g)
    return y[:3], dx[:3], dw


@pytest.mark.parametrize("padding", [np.nan, 1e30])
def test_a_spare_row_changes_no_scale_and_no_gradient(padding):
    x, w, g = exactly_summable((4, 32)), exactly_summable((3, 16, 32), 1), exactly_summable((4, 16), 2)
    want = both_passes(x[:3], w, g[:3])
    x[3] = g[3] = padding
    jax.tree.map(assert_same_bits, both_passes(x, w, g), want)
    np.testing.assert_array_equal(want[2], [g[:2].T @ x[:2], np.zeros((16, 32)), g[2:3].T @ x[2:3]])


@pytest.mark.parametrize("backend", ["xla", "triton"])
def test_empty_experts_and_spare_rows_get_no_gradient(backend):
    x = np.ones((4, 8), F32)
    x[3] = np.nan

    def total(x, w, sizes):
        return jaxq.grouped_linear(x, w, sizes, backend=backend).sum()

    for sizes in ([2, 0, 1], [0, 2, 1], [2, 1, 0], [0, 3, 0], [0, 0, 0]):
        leave_nan_in_freed_memory((4, 5), (4, 8), (3, 5, 8))
        dx, dw = jax.grad(total, (0, 1))(x, np.ones((3, 5, 8), F32), np.array(sizes))
        np.testing.assert_array_equal(dw, np.broadcast_to(np.array(sizes, F32)[:, None, None], dw.shape))
        np.testing.assert_array_equal(dx[:, 0], 5 * (np.arange(4) < sum(sizes)))
    assert not jax.grad(total, 1)(x[:0], np.ones((3, 5, 8), F32), np.zeros(3, np.int32)).any()


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((3, 0, 2), BF16),
        pytest.param((3, 0, 2), F32, marks=pytest.mark.gpu),
        *(pytest.param((rows, 9, 2 * rows), F16, marks=pytest.mark.gpu) for rows in (40, 90, 700)),
    ],
)
@pytest.mark.unoptimized
def test_wide_experts_in_mosaic(sizes, dtype):
    x, w = normal((sum(sizes), 320), dtype), normal((3, 200, 320), dtype, seed=1)
    want = np.concatenate([exact_product(*each) for each in zip(np.split(x, np.cumsum(sizes)), w, strict=False)])
    assert_product(jaxq.grouped_linear(x, w, np.array(sizes), out_dtype=F32, backend="mosaic"), want, 1e-5)


def test_sizes_that_do_not_fit():
    x, w = normal((5, 64)), bank(3, 8, 64, "mxfp4")
    with pytest.raises(ValueError, match="add up to 6"):
        jaxq.grouped_linear(x, w, np.array([2, 2, 2]))
    with pytest.raises(ValueError, match="holds -1"):
        jaxq.grouped_linear(x, w, np.array([2, -1, 2]))
    got = jax.jit(jaxq.grouped_linear)(x, w, np.array([2, -1, 2**31 - 1], np.int32))
    assert_product(got, exact(x, w, [2, 0, 3]), 1e-5)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("experts", [33, 65])
@pytest.mark.parametrize("backend", ["triton", "mosaic"])
def test_a_bank_of_several_gibibytes(experts, backend):
    last = jaxq.QArray.from_parts(jnp.ones((1, 8192, 8192), E4M3), 1.0, "fp8")
    w = dataclasses.replace(
        last, codes=jnp.pad(last.codes.view(np.uint8), ((experts - 1, 0), (0, 0), (0, 0))).view(E4M3)
    )
    got = jaxq.grouped_linear(np.ones((1, 8192), BF16), w, np.eye(experts, dtype=np.int32)[-1], backend=backend)
    np.testing.assert_array_equal(got.astype(F32), 8192)
