"""Rows beyond an extent may hold anything, and change no real row's result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq.runtime import padding
from tests import oracle
from tests.ops.matmul.support import tolerance
from tests.oracle import BF16, F32
from tests.support import assert_product, assert_same_bits, every_backend, exact_product, normal, on_a_gpu_but

pytestmark = pytest.mark.unoptimized


def within_extent(function):
    """`function(rows, *arrays)`, compiled once for any number of real rows."""

    @jax.jit
    def jitted(rows, *arrays):
        with padding.offering(padding.Extent(rows)):
            return function(*arrays)

    return lambda rows, *arrays: jitted(jnp.asarray(rows, np.int32).reshape(1), *arrays)


def padded(x, rows):
    """With values that would spoil any scale or sum."""
    x = x.copy()
    x[rows::2], x[rows + 1 :: 2] = 1e30, np.nan
    return x


@pytest.mark.parametrize("name", on_a_gpu_but(["fp8", "nvfp4", "fp8_128x128"], "nvfp4"))
def test_quantizers(name, backend):
    x, quantize = normal((256, 128)), within_extent(functools.partial(jaxq.quantize, format=name, backend=backend))
    for rows in (129, 200, 256):
        got, want = quantize(rows, padded(x, rows)), oracle.quantize(x[:rows], name)
        assert_same_bits(got.codes[:rows], want.codes)
        assert_same_bits(got.scales[: len(want.scales)], want.scales)


_PRODUCTS = [
    (256, 128, 128, "nvfp4", None),
    (256, 128, 128, "fp8", "fp8"),
    (16, 256, 512, "nvfp4", "fp8"),
    (128, 256, 8192, "nvfp4", "nvfp4"),
    (256, 256, 512, "mxfp6", None),
    (512, 1000, 512, "fp8_row", None),
    (6144, 4096, 256, "nvfp4", None),
    (6144, 4096, 256, "fp8_row", "fp8_row"),
    (3072, 2048, 256, "fp8_128x128", "fp8_1x128"),
]


@pytest.mark.parametrize("case", on_a_gpu_but(_PRODUCTS, *_PRODUCTS[:2]), ids=str)
def test_products(case):
    m, n, k, name, act_format = case
    x, w = normal((m, k)), jaxq.quantize(normal((n, k), seed=1), name, backend="xla")
    linear = within_extent(functools.partial(jaxq.linear, act_format=act_format, out_dtype=F32, backend="mosaic"))
    for rows in (m // 2 + 1, m - 3, m):
        want = exact_product(jaxq.quantize(x[:rows], act_format, backend="xla") if act_format else x[:rows], w)
        assert_product(linear(rows, padded(x, rows), w)[:rows], want, tolerance("mosaic"))


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["residual", "swiglu", "gradient"])
def test_tiles_that_overlap_give_the_bits_of_the_whole_product(op):
    function = {
        "residual": lambda x, w: jaxq.linear(x, w, residual=x),
        "swiglu": jaxq.swiglu_linear,
        "gradient": lambda x, w: jax.vjp(lambda x: jaxq.linear(x, w), x)[1](x)[0],
    }[op]
    x, w = normal((3072, 2048)), jaxq.quantize(normal((2048, 2048), seed=1), "nvfp4")
    want, function = jax.jit(function)(x, w), within_extent(function)
    for rows in (2049, 2700, 3071):
        assert_same_bits(function(rows, padded(x, rows), w)[:rows], want[:rows])


@every_backend
@pytest.mark.parametrize("recipe", on_a_gpu_but(["fp8", "fp8_row", "fp8_block", "mxfp8", "nvfp4"]))
def test_both_passes_of_training(recipe, backend):
    options = {"recipe": recipe, "backend": backend}
    forward = functools.partial(jaxq.training.forward, **options)
    backward = functools.partial(jaxq.training.backward, w_dtype=F32, key=jax.random.key(0), **options)
    x, w, g, rows = normal((1024, 256)), normal((384, 256), seed=1), normal((1024, 384), seed=2), 600
    y, saved = within_extent(forward)(rows, padded(x, rows), w)
    dx, *sums, _ = within_extent(backward)(rows, saved, padded(g, rows))
    x[rows:], g[rows:] = 0, 0
    want_y, saved = jax.jit(forward)(x, w)
    want_dx, *want_sums, _ = jax.jit(backward)(saved, g)
    assert_same_bits(y[:rows], want_y[:rows])
    assert_same_bits(dx[:rows], want_dx[:rows])
    for got, want in zip(sums, want_sums, strict=True):
        assert_product(got, np.float64(want), 1e-6)


def test_a_fused_product_has_a_gradient():
    def gradient(x, w):
        return jax.vjp(lambda x: jaxq.linear(x, w, act_format="fp8", residual=x, backend="mosaic"), x)[1](x)[0]

    x, w = normal((8, 128)), jaxq.quantize(normal((128, 128), seed=1), "nvfp4", backend="xla")
    want = np.float64(x[:5]) @ (oracle.decode(w) + np.eye(128))
    assert_product(within_extent(gradient)(5, padded(x, 5), w)[:5], want, 2**-8)


def test_an_op_that_would_ignore_an_extent_is_refused():
    with pytest.raises(AssertionError, match="does not know of padding"):
        within_extent(jaxq.dequantize)(3, jaxq.quantize(normal((4, 32), BF16), "fp8"))
