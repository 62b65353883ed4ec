"""In bf16, the derivatives of `moe` and `grouped_linear` run on the kernels of training. Those in f32 are the peer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq.ops.matmul.ragged import gradient
from tests.oracle import BF16, F32
from tests.support import assert_product, assert_same_bits, exact_product, normal

pytestmark = pytest.mark.unoptimized

SIZES, OWNERS = np.int32([130, 0, 7]), np.repeat([0, 2], [130, 7])
X, W, BIAS, G = normal((140, 64)), normal((3, 128, 64), seed=1), normal((3, 128), seed=2), normal((140, 128), seed=3)


@pytest.fixture(autouse=True)
def _references_for_kernels(monkeypatch):
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(gradient, "has_kernels", lambda target, *_: target.backend is None)


def assert_alike(got, want, tolerance):
    for ours, theirs in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert np.linalg.norm(np.ravel(F32(ours) - F32(theirs))) < tolerance * np.linalg.norm(np.ravel(F32(theirs)))


def product(x, w, bias=None, backend=None):
    return jaxq.grouped_linear(x, w, SIZES, bias, backend=backend)


def test_a_grouped_product():
    pull_back = jax.jit(lambda g, *args: jax.vjp(product, *args)[1](g))
    spare = F32([0] * 137 + [np.nan] * 3)[:, None].astype(BF16)
    assert "jaxq_trilinear" in str(pull_back.trace(G, X, W, BIAS).jaxpr)
    dx, dw, dbias = pull_back(G + spare, X + spare, W, BIAS)
    for expert in (0, 2):
        own = np.flatnonzero(expert == OWNERS)
        assert_product(dx[own], exact_product(G[own], W[expert].T), 1e-5)
        assert_product(dw[expert], exact_product(G[own].T, X[own].T), 1e-5)
        assert_product(dbias[expert], np.float64(G[own]).sum(0), 1e-5)
    assert not any(F32(each).any() for each in (dx[137:], dw[1], dbias[1]))


@pytest.mark.slow
def test_second_and_forward_derivatives_under_vmap():
    def curvature(backend, x, w):
        gradients = jax.grad(lambda *args: jnp.sum(product(*args, backend=backend) * G, dtype=F32), (0, 1))
        return jax.jvp(gradients, (x, w), (x[::-1], w[::-1]))[1]

    xs = np.stack([X, G[:, :64]])
    got, want = (jax.jit(jax.vmap(functools.partial(curvature, each), (0, None)))(xs, W) for each in (None, "xla"))
    assert_alike(got, want, 0.01)


@pytest.mark.parametrize(
    ("variant", "format"),
    [
        pytest.param("gpt_oss", None, marks=pytest.mark.slow),
        pytest.param("deepseek_v41", "mxfp4", marks=pytest.mark.gpu),
    ],
)
def test_a_layer(variant, format):
    ids, weights = np.int32([[0, 3], [2, -1], [3, 2], [3, 3]] * 35), np.abs(normal((140, 2), F32))
    weights[ids < 0] = np.nan
    stacks = [
        jaxq.quantize(each, format) if format else each for each in (normal((3, 4, 64, 64), F32) / 8).astype(BF16)
    ]
    experts = jaxq.Experts(*stacks, variant=variant, biases=list(normal((3, 4, 64))))

    @functools.partial(jax.jit, static_argnums=0)
    def gradients(backend, x, experts, weights):
        def layer(x, weights, trained):
            return jaxq.moe(x, experts if format else trained, ids, weights, backend=backend)

        return jax.vjp(layer, x, weights, None if format else experts)[1](G[:, :64])

    assert "jaxq_trilinear" in str(gradients.trace(None, X, experts, weights).jaxpr)
    got, again, want = (gradients(backend, X, experts, weights) for backend in (None, None, "xla"))
    jax.tree.map(assert_same_bits, again, got)
    assert_alike(got, want, 0.01)
