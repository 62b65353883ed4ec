"""The steps that a product's kernel takes over: the cast of x, a residual, and SwiGLU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.oracle import BF16, E4M3, F16, F32
from tests.support import assert_product, assert_same_bits, every_backend, exact_product, normal

pytestmark = pytest.mark.unoptimized


def on_a_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


# Each mainloop, split-K, and a fall back to separate steps. Only whole blocks of rows can be halved in place.
products = pytest.mark.parametrize(
    ("m", "n", "k", "name", "act_format", "dtype"),
    [
        (3, 136, 192, "nvfp4", None, BF16),
        pytest.param(70, 256, 256, "fp8_128x128", "fp8_1x128", BF16, marks=pytest.mark.slow),
        pytest.param(40, 136, 2560, "mxfp4", None, F16, marks=pytest.mark.slow),
        pytest.param(3, 134, 192, "fp8_128x128", "fp8_row", BF16, marks=pytest.mark.slow),
        on_a_gpu(1, 28672, 1024, "nvfp4", None, BF16),
        on_a_gpu(3, 1000, 2880, "fp8_row", "fp8_row", BF16),
        on_a_gpu(29, 1000, 576, "fp8", None, F16),
        on_a_gpu(100, 1000, 576, "mxfp4", "fp8_row", BF16),
        on_a_gpu(1100, 9000, 576, "nvfp4", None, BF16),
        on_a_gpu(1100, 4352, 512, "fp8_128x128", "fp8_1x128", BF16),
    ],
)


def layer(m, n, k, name, dtype):
    return normal((m, k), dtype), jaxq.quantize(normal((n, k), F32, seed=1) / k**0.5, name), normal(n, dtype, seed=2)


def swiglu(y):
    gate, up = np.split(np.asarray(y).astype(np.float64), 2, -1)
    return gate / (1 + np.exp(-gate)) * up


@products
def test_a_residual_is_added_to_the_rounded_result(m, n, k, name, act_format, dtype):
    operands, residual = layer(m, n, k, name, dtype), normal((m, n), dtype, seed=3)
    product = functools.partial(jaxq.linear, *operands, act_format=act_format, backend="mosaic")
    assert_same_bits(product(residual=residual), (np.asarray(product()).astype(F32) + residual).astype(dtype))


@products
def test_swiglu_joins_the_rounded_halves(m, n, k, name, act_format, dtype):
    operands, options = layer(m, n, k, name, dtype), {"act_format": act_format, "backend": "mosaic"}
    assert_product(jaxq.swiglu_linear(*operands, **options), swiglu(jaxq.linear(*operands, **options)), 1e-6)


@pytest.mark.slow
@every_backend
def test_both_with_leading_axes(backend):
    x, w, residual = normal((2, 3, 64)), jaxq.quantize(normal((16, 64), seed=1) / 8, "fp8_row"), normal((2, 3, 16))
    want = exact_product(x, w)
    assert_product(jaxq.linear(x, w, residual=residual, backend=backend), want + residual.astype(F32), 4e-3)
    assert_product(jaxq.swiglu_linear(x, w, backend=backend), swiglu(want), 8e-3)


@pytest.mark.parametrize("backend", ["xla", pytest.param("mosaic", marks=pytest.mark.slow)])
def test_gradients_are_those_of_the_separate_steps(backend):
    (x, w, bias), residual = layer(4, 128, 64, "nvfp4", BF16), normal((4, 128), seed=3)
    wide = oracle.decode(w).astype(F32)

    def ours(x, bias, residual):
        gated = jaxq.swiglu_linear(x, w, bias, backend=backend)
        return jaxq.linear(gated, w, residual=residual, backend=backend).astype(F32)

    def plain(x, bias, residual):
        gate, up = jnp.split(jnp.dot(x, wide.T, precision="highest") + bias[None], 2, -1)
        return jnp.dot(jax.nn.silu(gate) * up, wide.T, precision="highest") + residual

    def gradients(f, *args):
        return jax.jit(jax.grad(lambda *args: (f(*args) ** 2).sum(), (0, 1, 2)))(*args)

    wanted = gradients(plain, *(each.astype(F32) for each in (x, bias, residual)))
    for got, want in zip(gradients(ours, x, bias, residual), wanted, strict=True):
        assert_product(got, np.asarray(want, np.float64), 0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: jaxq.linear(x, w, residual=normal((2, 4))), r"residual has shape \(2, 4\).*\(2, 5\)"),
        (lambda x, w: jaxq.linear(x, w, residual=normal((2, 5), F32)), "residual.*float32"),
        (lambda x, w: jaxq.linear(x, w, residual=normal((2, 5)), out_dtype=E4M3), "out_dtype"),
        (jaxq.swiglu_linear, "as many of up's"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(normal((2, 32)), normal((5, 32)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "k", "name", "scale", "dtype"),
    [
        (1, 4096, "fp8_row", None, BF16),
        (3, 2880, "fp8_row", None, F16),
        (11, 576, "fp8", None, BF16),
        (27, 512, "fp8_row", None, BF16),
        (7, 1536, "fp8_e5m2", None, BF16),
        (5, 576, "fp8", 2.0**-9, BF16),
    ],
)
def test_few_rows_are_rounded_in_the_product_as_quantize_rounds_them(m, k, name, scale, dtype):
    x = (normal((m, k), F32) * np.exp2(np.linspace(-8, 8, m, dtype=F32))[:, None]).astype(dtype)
    identity = jaxq.QArray.from_parts(np.eye(k).astype(E4M3), 1.0, "fp8")
    product = jax.jit(functools.partial(jaxq.linear, act_format=name, act_scale=scale, out_dtype=F32))
    assert [each.op for each in jaxq.explain(product, x, identity).choices] == ["linear"]
    np.testing.assert_array_equal(product(x, identity), oracle.quantize(x, name, scale=scale).exact)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8_row", "fp8_128x128", "mxfp4", "nvfp4"])
def test_rounding_in_the_product_keeps_zeros_and_confines_nan(name):
    x, w, bias = layer(4, 200, 2880, name, BF16)
    x[1], x[2, 7], x[3, -1] = 0, np.nan, np.inf
    got = np.asarray(jaxq.linear(x, w, bias, act_format="fp8_row", out_dtype=F32))
    assert_product(got[:2], exact_product(oracle.quantize(x[:2], "fp8_row").exact, w, bias), 1e-5)
    assert np.isnan(got[2:]).all()
