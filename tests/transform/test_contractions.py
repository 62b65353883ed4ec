"""`dot_general` and `einsum`."""

import functools

import jax
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.oracle import BF16, F32
from tests.support import assert_product, assert_same_bits, normal

pytestmark = pytest.mark.unoptimized

SIZES = {"b": 2, "t": 3, "h": 4, "n": 6, "k": 32}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def operands(subscripts):
    labels = subscripts.partition("->")[0].split(",")
    return [normal([SIZES[each] for each in own], F32, seed) for seed, own in enumerate(labels)]


@pytest.mark.parametrize("format", ["nvfp4", slow("fp8")])
@pytest.mark.parametrize(
    "subscripts", ["kbt,hnk->nthb", slow("tk,nk->tn"), slow("btk,bnk->tnb"), slow("hbk,bhnk->nbh"), slow("k,bhnk->hbn")]
)
def test_a_packed_weight(subscripts, format):
    x, w = operands(subscripts)
    q = jaxq.quantize(w, format)
    assert_product(
        jax.jit(functools.partial(jaxq.einsum, subscripts))(x, q), np.einsum(subscripts, x, oracle.decode(q)), 1e-5
    )


def test_a_sum_across_the_packed_rows_is_right_and_warns():
    x, w = operands("tn,nk")
    q = jaxq.quantize(w, "fp8")
    with pytest.warns(UserWarning, match="decoded"), jax.default_matmul_precision("highest"):
        assert_product(jaxq.dot_general(x, q, (((1,), (0,)), ((), ()))), x @ oracle.decode(q), 1e-5)


@pytest.mark.parametrize("subscripts", ["thk,knh->nt", slow("btk,kbn->tbn")])
def test_a_recipe(subscripts):
    x, w = operands(subscripts)
    x = x.astype(BF16)
    axes = tuple(axis for axis, label in enumerate(subscripts) if label == "b")
    if axes:  # Each member of a batch has its own scales.
        xs, ws = np.stack([rounded(each) for each in x]), np.stack([rounded(each) for each in w.swapaxes(0, 1)], 1)
    else:
        xs, ws = rounded(x), rounded(w)
    got = jax.jit(functools.partial(jaxq.einsum, subscripts, recipe="fp8"))(x, w)
    assert got.dtype == BF16
    assert_product(got, np.einsum(subscripts, xs, ws), 1e-3)


def rounded(values):
    return oracle.quantize(values, "fp8").exact.astype(np.float64)


@pytest.mark.slow
def test_it_fits_flax():
    nn = pytest.importorskip("flax.linen")
    x, w = operands("tk,kn")
    layer = nn.Dense(6, use_bias=False, dot_general=functools.partial(jaxq.dot_general, recipe="fp8"))
    got = jax.grad(lambda w: (layer.apply({"params": {"kernel": w}}, x) ** 2).sum())(w)
    assert_same_bits(got, jax.grad(lambda w: (jaxq.training.linear(x, w, transposed=True) ** 2).sum())(w))


def test_refusals():
    x, w = operands("tk,nk")
    with pytest.raises(TypeError, match="leave recipe out"):
        jaxq.einsum("tk,nk->tn", x, jaxq.quantize(w, "fp8"), recipe="fp8")
    with pytest.raises(TypeError, match="two axes or more"):
        jaxq.einsum("tk,k->t", x, w[0], recipe="fp8")
