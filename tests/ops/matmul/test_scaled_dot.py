"""Blackwell's back end, which a CPU runs through JAX's own fallback."""

import jax
import numpy as np
import pytest

import jaxq
from jaxq.runtime.device import device_for
from tests import oracle
from tests.oracle import BF16, F32
from tests.support import assert_product, exact_product, normal


@pytest.fixture(autouse=True)
def _on_blackwell_or_a_cpu():
    with jax.default_device(None if device_for().has_block_scaling else "cpu"):
        yield


@pytest.mark.parametrize(
    ("x_format", "w_format"),
    [("mxfp8", "mxfp8"), ("mxfp8_e5m2", "mxfp8"), ("mxfp4", "mxfp4"), ("mxfp8", "mxfp4"), ("nvfp4", "nvfp4")],
)
def test_values_and_the_gradient(x_format, w_format):
    x, w = (normal(shape, F32, seed) for seed, shape in enumerate([(2, 5, 160), (24, 160)]))
    x, w = (each * np.exp2(np.arange(160) // 16 % 5, dtype=F32) for each in (x, w))
    bias, g = normal(24, BF16, 2), normal((2, 5, 24), F32, 3)
    qx, qw = oracle.quantize(x.reshape(10, 160), x_format).exact, oracle.quantize(w, w_format).exact

    def layer(x):
        return jaxq.linear(x, jaxq.quantize(w, w_format), bias, act_format=x_format, backend="scaled_dot")

    y, pull = jax.vjp(layer, x)
    assert_product(y.reshape(10, 24), exact_product(qx, qw, bias), 1e-5)
    assert_product(pull(g)[0].reshape(10, 160), exact_product(g.reshape(10, 24), qw.T), 1e-5)


@pytest.mark.parametrize(
    ("act_format", "depth", "reason"),
    [(None, 64, "both operands in MX"), ("nvfp4", 64, "both operands in MX"), ("mxfp8", 48, "a multiple of 32")],
)
def test_what_it_does_not_take(act_format, depth, reason):
    x = normal((4, depth))
    with pytest.raises(ValueError, match=reason):
        jaxq.linear(x, jaxq.quantize(x, "mxfp8"), act_format=act_format, backend="scaled_dot")
