"""`quantize_params` with a calibration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq.calibration import FallbackWarning, fit
from tests.oracle import F32
from tests.support import assert_same_parts, normal

pytestmark = [pytest.mark.unoptimized, pytest.mark.slow]

W = normal((2, 32, 48), F32)  # [members, in, out]
XS = np.stack([normal((512, 32), F32, seed) @ normal((32, 32), F32, seed + 2) for seed in (1, 2)])
FUNCTIONS = {
    "scanned": (lambda w, xs: jax.lax.map(lambda pair: pair[0] @ pair[1], (xs, w)), XS),
    "batched": (lambda w, xs: jnp.einsum("etk,ekn->etn", xs, w), XS),
    "sharing rows": (lambda w, xs: jnp.einsum("tk,ekn->etn", xs[0], w), XS[[0, 0]]),
}


@pytest.mark.parametrize("way", FUNCTIONS)
def test_each_member_of_a_stack_is_fitted_to_its_own_rows(way):
    (fn, rows), options = FUNCTIONS[way], {"format": "nvfp4", "calibration": np.split(XS, 2, 1)}
    with jax.default_matmul_precision("highest"):
        got = np.asarray(jaxq.quantize_params(fn, W, XS, **options).dequantize())
        searched = np.asarray(jaxq.quantize_params(fn, W, XS, format="nvfp4", calibration="search").dequantize())
    for x, w, own, other in zip(rows, W, got, searched, strict=True):
        assert np.linalg.norm(x @ (own - w)) < 0.9 * np.linalg.norm(x @ (other - w))


def test_a_branch_that_no_batch_takes_is_searched_and_named():
    def fn(params, x, activation):
        y = jax.lax.cond(x[0, 0] > 1e9, lambda: x @ params["rare"], lambda: x @ params["usual"])
        return getattr(jax.nn, activation)(y)

    params, batch = {"rare": W[0], "usual": W[1]}, (XS[0], "relu")
    with pytest.warns(FallbackWarning, match="^'rare': the weight saw no input"):
        packed = jaxq.quantize_params(fn, params, *batch, format="nvfp4", calibration=[batch])
    assert_same_parts(packed["rare"].matrices, fit(W[0].T, "nvfp4"))


@pytest.mark.parametrize("calibration", ["gptq", [], XS])
def test_what_is_no_list_of_batches(calibration):
    with pytest.raises(ValueError, match="a list of at least one batch"):
        jaxq.quantize_params(FUNCTIONS["batched"][0], W, XS, format="nvfp4", calibration=calibration)


def test_rows_that_are_split_between_devices():
    fn, options = (lambda w, x: x @ w), {"format": "nvfp4"}
    with jax.default_device(jax.devices("cpu")[0]):
        want = jaxq.quantize_params(fn, W[0], XS[0], **options, calibration=[XS[0]])
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu")[:4])):
        x = jax.device_put(XS[0], jax.P("rows"))
        got = jaxq.quantize_params(fn, W[0], x, **options, calibration=[x])
    assert np.mean(np.asarray(got.matrices.codes) == np.asarray(want.matrices.codes)) > 0.98
