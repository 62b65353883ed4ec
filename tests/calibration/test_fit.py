"""`fit`, against NumPy."""

import functools

import jax
import numpy as np
import pytest

import jaxq
from jaxq.calibration import FallbackWarning, fit
from tests import oracle
from tests.oracle import BF16, E2M1, E4M3, F32
from tests.support import assert_same_parts, normal, on_a_gpu_but

pytestmark = [pytest.mark.unoptimized, pytest.mark.slow]

N, K = 40, 72  # Blocks at both edges are partial.
W = normal((N, K), F32) * np.linspace(0.01, 1, N, dtype=F32)[:, None]
X = normal((1024, K), F32, 1) @ (normal((K, K), F32, 2) * np.geomspace(1, 0.03, K, dtype=F32)[:, None])
HESSIAN = X.T @ X
_KINDS = "fp8_row", "fp8_128x128", "mxfp4", "nvfp4", "int4_1x32"
every_format = pytest.mark.parametrize("name", on_a_gpu_but(oracle.FORMATS, *_KINDS))


def error(q, x=None, w=W):
    errors = oracle.decode(q) - w
    return np.sum((errors if x is None else x @ errors.T) ** 2)


@every_format
def test_the_search_lowers_the_weights_error_and_gptq_the_products(name):
    nearest, searched, corrected = jaxq.quantize(W, name), fit(W, name), fit(W, name, hessian=HESSIAN)
    for q in (searched, corrected):
        assert str(jax.tree.map(jax.typeof, q)) == str(jax.tree.map(jax.typeof, nearest))
    assert error(searched) <= error(nearest) * (0.8 if name == "nvfp4" else 1)
    unseen = normal((1024, K), F32, 3) @ np.linalg.cholesky(HESSIAN).T
    assert error(corrected, unseen) < 0.7 * error(searched, unseen)


def test_the_search_is_as_good_as_trying_every_scale():
    q = fit(W, "nvfp4")
    blocks, unit = W[:, :64].reshape(N, 4, 1, 16), np.asarray(q.global_scale)
    scales = np.arange(1, 127, dtype=np.uint8).view(E4M3).astype(F32)[:, None] * unit
    least = np.square(oracle.cast(blocks / scales, E2M1).astype(F32) * scales - blocks).sum(-1).min(-1).sum()
    assert np.square(oracle.decode(q) - W)[:, :64].sum() < 1.01 * least


def test_under_a_fixed_scale_it_is_the_papers_algorithm():
    w, damped = W[:, :32].astype(np.float64), HESSIAN[:32, :32].astype(np.float64)
    q, sizes = fit(W[:, :32], "fp8", hessian=HESSIAN[:32, :32], scale=2.0**-6), np.diag(damped)
    inverse = np.linalg.inv(damped + np.diag(0.1 * sizes + 1e-4 * sizes.mean()))
    for j in np.argsort(-sizes):
        rounded = oracle.cast(w[:, j].astype(F32) * 64, E4M3).astype(np.float64) / 64
        w -= np.outer(w[:, j] - rounded, inverse[j] / inverse[j, j])
        inverse -= np.outer(inverse[:, j], inverse[j] / inverse[j, j])
    assert np.mean(np.isclose(oracle.decode(q), w, 1e-6, 1e-9)) > 0.99


@pytest.mark.parametrize(
    ("hessian", "cause"),
    [
        (0 * HESSIAN, "saw no input"),
        (X[:20].T @ X[:20], "singular"),
        (-HESSIAN, "singular"),
        (HESSIAN - np.diag(np.diag(HESSIAN)) * F32(0.99), "singular"),
        (np.where(np.eye(K, k=3), F32("nan"), HESSIAN), "not finite"),
    ],
)
def test_a_useless_hessian_gives_the_search_and_says_so(hessian, cause):
    with pytest.warns(FallbackWarning, match=cause):
        assert_same_parts(fit(W, "nvfp4", hessian=hessian), fit(W, "nvfp4"))


def test_dead_inputs_keep_their_columns():
    x = X * (np.arange(K) >= 20)
    with pytest.warns(FallbackWarning, match="some inputs are always zero"):
        q = fit(W, "nvfp4", hessian=x.T @ x)
    searched = fit(W, "nvfp4")
    np.testing.assert_array_equal(oracle.decode(q)[:, :16], oracle.decode(searched)[:, :16])
    assert error(q, x) < error(searched, x)


@every_format
def test_zeros_and_extreme_sizes_are_kept_and_nan_spreads_as_in_quantize(name):
    for size in (1e-30, 1e30):
        w = W * F32(size) * (np.arange(N) >= 32)[:, None]
        q = fit(w, name, hessian=HESSIAN * F32(size))
        assert not oracle.decode(q)[:32].any()
        assert error(q, X, w) < error(jaxq.quantize(w, name), X, w)
    w[35, 3], w[39, 70] = np.nan, np.inf
    with pytest.warns(FallbackWarning, match="not finite"):
        q = fit(w, name, hessian=HESSIAN)
    np.testing.assert_array_equal(np.isnan(oracle.decode(q)), np.isnan(oracle.quantize(w, name).exact))


def test_a_stack_under_jit_keeps_its_type_and_a_fixed_global_scale():
    one = functools.partial(fit, format="nvfp4", scale=2.0**-9)
    stack = np.stack([W, -W]).astype(BF16)
    q = jax.jit(jax.vmap(lambda w, hessian: one(w, hessian=hessian)))(stack, np.stack([HESSIAN, 0 * HESSIAN]))
    assert (q.dtype, q.global_scale.tolist()) == (BF16, [2.0**-9] * 2)
    assert_same_parts(q[1], one(stack[1]))
    assert error(q[0], X) < 0.7 * error(one(stack[0]), X)


def test_bad_calls():
    with pytest.raises(ValueError, match=r"hessian has shape \(1024, 72\).*x.T @ x"):
        fit(W, "nvfp4", hessian=X)
    with pytest.raises(ValueError, match=r"w has shape \(2, 3\), but nvfp4 packs"):
        jaxq.calibration.fit(np.ones((2, 3), np.float32), "nvfp4")
    with pytest.raises(ValueError, match="map fit over a stack"):
        fit(W[None], "nvfp4")
