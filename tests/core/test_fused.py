"""`swiglu_qdq` and `rmsquant`, which involve `exp` and sums and so meet tolerances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.oracle import BF16, F32
from tests.support import normal, rmsquant_inputs


@pytest.mark.parametrize(("dtype", "routed", "limit"), [(BF16, False, None), (F32, True, 10.0), (np.float16, True, 0)])
def test_swiglu(dtype, routed, limit, backend):
    gate, up = ((6 * normal((7, 3, 416), F32, seed)).astype(dtype) for seed in (0, 1))
    route_weight = np.abs(normal((7, 3), F32)) if routed else None
    got = jaxq.swiglu_qdq(gate, up, route_weight, limit=limit, backend=backend)
    assert (got.shape, got.dtype) == (gate.shape, BF16)
    assert np.mean(np.asarray(got) == oracle.swiglu_qdq(gate, up, route_weight, limit)) > 0.999


def test_swiglu_keeps_nan_through_its_clamps_and_survives_extreme_gates(backend):
    gate, up = np.ones((4, 64), BF16), np.ones((4, 64), BF16)
    gate[0, 0], up[1, 40], gate[2], gate[3] = np.nan, np.nan, -1e30, 1e30
    got = np.asarray(jaxq.swiglu_qdq(gate, up, limit=10, backend=backend)).astype(F32)
    np.testing.assert_array_equal(got, oracle.swiglu_qdq(gate, up, limit=10).astype(F32))
    assert np.isnan(got).sum() == 64


def test_swiglu_has_the_gradient_of_the_unrounded_function(backend):
    gate, up = 4 * normal((2, 32), F32), normal((2, 32), F32, seed=1)
    d_gate, d_up = jax.grad(lambda *both: jaxq.swiglu_qdq(*both, backend=backend).sum(dtype=F32), (0, 1))(gate, up)
    sigmoid = 1 / (1 + np.exp(-gate))
    np.testing.assert_allclose(d_up, gate * sigmoid, rtol=1e-5)
    np.testing.assert_allclose(d_gate, up * sigmoid * (1 + gate * (1 - sigmoid)), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "shape", [(2048,), (2, 9, 2048), (37, 256), (5, 512), (3, 4096), pytest.param((9001, 2048), marks=pytest.mark.gpu)]
)
def test_rmsquant(shape, backend):
    inputs = rmsquant_inputs(shape)
    packed, norms = jaxq.rmsquant(*inputs, backend=backend)
    want_packed, want_norms = oracle.rmsquant(*inputs)
    assert (packed.shape, packed.dtype, norms.shape, norms.dtype) == (want_packed.shape, np.uint8, shape[:-1], F32)
    np.testing.assert_allclose(norms, want_norms, rtol=2e-6, atol=1e-9)
    assert np.mean(np.asarray(packed) != want_packed) < 0.001


def test_rmsquant_outside_the_kernels_widths_uses_the_reference():
    inputs = rmsquant_inputs((50, 64))
    assert np.mean(np.asarray(jaxq.rmsquant(*inputs)[0]) != oracle.rmsquant(*inputs)[0]) < 0.001


def test_rmsquant_never_reads_another_row(backend):
    x, weight, permutation, signs, bounds = rmsquant_inputs((3, 256))
    wild = permutation.copy()
    wild[:2], permutation[:2] = (300, -5), 255
    got, want = (jaxq.rmsquant(x, weight, each, signs, bounds, backend=backend)[0] for each in (wild, permutation))
    assert jnp.array_equal(got, want)


def test_empty(backend):
    packed, norms = jaxq.rmsquant(*rmsquant_inputs((0, 2048)), backend=backend)
    assert (packed.shape, norms.shape) == ((0, 1024), (0,))
    x = np.zeros((0, 64), BF16)
    assert jaxq.swiglu_qdq(x, x, backend=backend).shape == jaxq.act_qdq(x, backend=backend).shape == (0, 64)
