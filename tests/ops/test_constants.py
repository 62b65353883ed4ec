"""An operand that `jit` closes over gives what it gives as an argument, whatever XLA's constant folder makes of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from tests import oracle
from tests.oracle import BF16, E4M3, F32
from tests.support import normal, rmsquant_inputs

X, W, BIAS, STACK = normal((8, 64)), normal((32, 64), seed=1), normal(32, seed=2), normal((2, 32, 64), seed=3)
IDS, WEIGHTS = np.random.default_rng(0).integers(2, size=(8, 2), dtype=np.int32), normal((8, 2), F32)
SCALES = np.abs(normal((8, 4), F32)).astype(E4M3)


def packed(w, name):
    q = oracle.quantize(w, name)
    return jaxq.QArray(q.codes, q.scales, q.global_scale, jaxq.get_format(name))


def gradients(recipe):
    def loss(x, w, bias):
        return (jaxq.training.linear(x, w, bias, recipe=recipe).astype(F32) ** 2).sum()

    return jax.grad(loss, (0, 1, 2))


def moe(op):
    return lambda x, gate, down, ids, weights: op(x, jaxq.Experts(gate, gate, down), ids, weights)


LAYER = X, packed(STACK, "mxfp8"), packed(normal((2, 64, 32)), "mxfp8"), IDS, WEIGHTS
OPS = {
    "amax": (jaxq.amax, X),
    "quantize": (lambda x: jaxq.quantize(x, "nvfp4"), X),
    "dequantize": (jaxq.dequantize, packed(X, "mxfp8")),
    "fake_quantize": (lambda x: jaxq.fake_quantize(x, "fp8_row"), X),
    "lossless_twin": (jaxq.lossless_twin, oracle.quantize(W, "fp8_32x32").values(BF16)),
    "swizzle_scales": (jaxq.swizzle_scales, SCALES),
    "unswizzle_scales": (lambda scales: jaxq.unswizzle_scales(scales, 8, 4), np.resize(SCALES, (3, 512))),
    "linear": (jaxq.linear, packed(X, "fp8_row"), packed(W, "fp8"), BIAS),
    "packed linear": (jaxq.linear, X, packed(W, "nvfp4")),
    "swiglu_linear": (jaxq.swiglu_linear, X, packed(W, "nvfp4"), BIAS),
    "batched_linear": (jaxq.batched_linear, X.reshape(4, 2, 64), packed(STACK, "mxfp8")),
    "grouped_linear": (jaxq.grouped_linear, X, packed(STACK, "mxfp8"), np.int32([3, 5])),
    "route": (functools.partial(jaxq.route, top_k=2), X, W, BIAS),
    "moe": (moe(jaxq.moe), *LAYER),
    "moe_slots": (moe(jaxq.moe_slots), *LAYER),
    "moe_combine": (jaxq.moe_combine, normal((8, 2, 64)), X, IDS),
    "act_qdq": (jaxq.act_qdq, X),
    "swiglu_qdq": (jaxq.swiglu_qdq, X, X[::-1], WEIGHTS[:, :1]),
    "markov_logits": (jaxq.markov_logits, normal((8, 32), F32), IDS[:, 0], X, W),
    "rmsquant": (jaxq.rmsquant, *rmsquant_inputs((8, 64))),
    "rotated": (lambda x: jaxq.dequantize_rotated(jaxq.quantize_rotated(x)), X),
    "rotated_linear": (lambda x, w, bias: jaxq.rotated_linear(x, jaxq.quantize_rotated(w), bias), X, W, BIAS),
    **{f"training in {name}": (gradients(name), X, W, BIAS) for name in ("fp8", "fp8_row", "fp8_block", "nvfp4")},
}


def folded(leaf):
    """A constant that XLA must compute, through the transpose that once misled it."""
    leaf = np.asarray(leaf)
    if leaf.ndim < 2:
        return jnp.asarray(leaf)
    bits = leaf.view(f"u{leaf.itemsize}").mT.astype(np.uint32)
    return jax.jit(lambda bits: lax.bitcast_convert_type(bits.astype(f"u{leaf.itemsize}"), leaf.dtype).mT)(bits)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_each_operand_may_be_a_constant(name):
    op, *operands = OPS[name]
    op = jax.jit(op)

    @jax.jit
    def with_each_constant(*traced):
        return [op(*traced[:i], jax.tree.map(folded, each), *traced[i + 1 :]) for i, each in enumerate(operands)]

    want = jax.tree.leaves(op(*operands))
    for result in with_each_constant(*operands):
        for got, expected in zip(jax.tree.leaves(result), want, strict=True):
            np.testing.assert_allclose(np.asarray(got).astype(F32), np.asarray(expected).astype(F32), 1e-5, 1e-6)


def test_the_gradient_of_a_loss_that_closes_over_its_input():
    x, w = normal((64, 128), F32), normal((32, 128), F32, seed=1)
    got = jax.jit(jax.grad(lambda w: (jaxq.training.linear(x, w, recipe="fp8") ** 2).sum()))(w)
    want = 2 * (x @ w.T).T @ x
    assert np.linalg.norm(got - want) < 0.06 * np.linalg.norm(want)
