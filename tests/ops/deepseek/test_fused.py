"""`swiglu_qdq` and `rmsquant`, which involve `exp` and sums and so meet tolerances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.oracle import BF16, F32
from tests.support import every_backend, normal, rmsquant_inputs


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


@pytest.mark.slow
@pytest.mark.unoptimized
@every_backend
@pytest.mark.parametrize(
    ("shape", "is_normed"),
    [
        ((2048,), True),
        ((2, 9, 2048), False),
        ((37, 256), True),
        ((37, 576), False),
        ((3, 640), True),
        ((3, 2880), True),
        ((2, 14336), True),
        ((2, 16384), False),
        *(
            pytest.param((rows, width), is_normed, marks=pytest.mark.gpu)
            for rows, width in (
                (9001, 2048),
                (5, 512),
                (200, 1024),
                (11, 1536),
                (5003, 320),
                (701, 3072),
                (301, 4096),
                (9, 5120),
                (9, 8192),
                (9, 16320),
            )
            for is_normed in (False, True)
        ),
    ],
    ids=str,
)
def test_rmsquant(shape, is_normed, backend):
    x, weight, *rest = rmsquant_inputs(shape)
    inputs = x, weight if is_normed else None, *rest
    packed, norms = jaxq.rmsquant(*inputs, backend=backend)
    want_packed, want_norms = oracle.rmsquant(*inputs)
    assert (packed.shape, packed.dtype, norms.shape, norms.dtype) == (want_packed.shape, np.uint8, shape[:-1], F32)
    np.testing.assert_allclose(norms, want_norms, rtol=2e-6, atol=1e-9)
    assert np.mean(np.asarray(packed) != want_packed) < 0.001


def test_rmsquant_outside_the_kernels_widths_uses_the_reference():
    inputs = rmsquant_inputs((50, 72))
    assert np.mean(np.asarray(jaxq.rmsquant(*inputs)[0]) != oracle.rmsquant(*inputs)[0]) < 0.001


@pytest.mark.unoptimized
@every_backend
@pytest.mark.parametrize("width", [256, 320])
@pytest.mark.slow
def test_rmsquant_never_reads_another_row(width, backend):
    x, weight, permutation, signs, bounds = rmsquant_inputs((3, width))
    wild = permutation.copy()
    wild[:4], permutation[:4] = (width, -5, 2**31 - 1, -(2**31)), width - 1
    got, want = (jaxq.rmsquant(x, weight, each, signs, bounds, backend=backend)[0] for each in (wild, permutation))
    assert jnp.array_equal(got, want)


def test_empty(backend):
    packed, norms = jaxq.rmsquant(*rmsquant_inputs((0, 2048)), backend=backend)
    assert (packed.shape, norms.shape) == ((0, 1024), (0,))
    x = np.zeros((0, 64), BF16)
    assert jaxq.swiglu_qdq(x, x, backend=backend).shape == jaxq.act_qdq(x, backend=backend).shape == (0, 64)
