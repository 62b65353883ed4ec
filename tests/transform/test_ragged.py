"""`autocast` and `quantize_params` on `lax.ragged_dot`."""

import jax
import numpy as np
import pytest
from jax import lax

import jaxq
from tests import oracle
from tests.oracle import F32
from tests.support import assert_product, assert_same_bits, exact_product, normal

pytestmark = pytest.mark.unoptimized

X, SIZES, OWN = normal((9, 64), F32), np.int32([5, 0, 3]), {0: slice(0, 5), 2: slice(5, 8)}
PARAMS = {"experts": normal((2, 3, 64, 32), F32, 1)}


def model(params, x, sizes=SIZES):
    return lax.map(lambda w: lax.ragged_dot(x, w, sizes), params["experts"])


def rounded(values, name="mxfp8"):
    return oracle.quantize(np.ascontiguousarray(values), name).exact


def assert_on_rounded_weights(y, x):
    for layer, (expert, own) in zip((0, 1), OWN.items(), strict=True):
        assert_product(y[layer, own], exact_product(x[own], rounded(PARAMS["experts"][layer, expert].T)), 1e-5)
    assert not y[:, 8:].any()


def test_in_a_recipe():
    @jax.jit
    def both_passes(params):
        y, pull_back = jax.vjp(lambda params: jaxq.autocast(model, "mxfp8")(params, X), params)
        return y, pull_back(np.ones(y.shape, F32))[0]["experts"]

    y, dw = both_passes(PARAMS)
    assert_on_rounded_weights(y, rounded(X))
    assert_product(dw[1, 2], exact_product(rounded(X)[OWN[2]].T, np.ones((32, 3))), 1e-5)


def test_on_packed_weights():
    packed = jaxq.quantize_params(model, PARAMS, X, format="mxfp8")
    assert_on_rounded_weights(jax.jit(jaxq.autocast(model))(packed, X), X)


@pytest.mark.slow
def test_each_expert_is_fitted_to_its_own_rows():
    batch = normal((300, 64), F32), np.int32([100] * 3)
    packed = jaxq.quantize_params(model, PARAMS, *batch, format="int4_1x32", calibration=[batch])["experts"].matrices
    alone = jaxq.calibration.fit(PARAMS["experts"][1, 2].T, "int4_1x32", hessian=batch[0][200:].T @ batch[0][200:])
    assert np.mean(packed.codes[5] == alone.codes) > 0.98


def test_a_recipe_that_experts_lack_leaves_them_wide():
    def with_a_dense_layer(params, x):
        return model(params, x @ params["proj"])

    converted, params = jaxq.autocast(with_a_dense_layer, "fp8"), PARAMS | {"proj": np.zeros((64, 64), F32)}
    with pytest.warns(UserWarning, match="leaves experts wide, since experts have no recipe with weights in fp8"):
        jax.eval_shape(converted, params, X)
    outcomes = {each.name: each.format for each in jaxq.explain(converted, params, X).weights}
    assert outcomes == {"experts": None, "proj": "fp8"}


def test_a_ragged_sum_is_left_as_it_is():
    def ragged_sum(params, x):
        numbers = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
        return lax.ragged_dot_general(x, params["w"], SIZES, numbers)

    with pytest.warns(UserWarning, match="converts no product"):
        assert_same_bits(jaxq.autocast(ragged_sum, "mxfp8")({"w": X}, X), ragged_sum({"w": X}, X))
