"""The passes for a framework that rounds or keeps the weight itself."""

import jax
import numpy as np
import pytest

from jaxq import training
from tests.support import assert_same_bits

pytestmark = pytest.mark.unoptimized

X, W = (np.random.default_rng(rows).standard_normal((rows, 160), np.float32) for rows in (4, 48))


def assert_same(got, want):
    jax.tree.map(assert_same_bits, got, want)


@pytest.mark.parametrize(("recipe", "transposed"), [("fp8_row", True), ("fp8_block", False), ("mxfp4", True)], ids=str)
def test_the_saved_weight_is_the_one_that_forward_saves(recipe, transposed):
    w = W.T if transposed else W
    _, saved = training.forward(X, w, recipe=recipe, transposed=transposed, wants=(True, False))
    assert_same(training.saved_weight(w, recipe, transposed=transposed), saved.w)


def test_a_rounded_weight_gives_the_same_pass():
    rounded = training.quantized_weight(W, "fp8")
    y, saved = training.forward(X, W)
    assert_same(training.forward(X, rounded), (y, saved))
    assert_same(training.saved_weight(rounded, "fp8"), saved.w)


def test_a_rounded_weight_must_suit_the_recipe():
    rounded = training.quantized_weight(W, "fp8")
    with pytest.raises(ValueError, match="only a per-tensor FP8 recipe"):
        training.forward(X, rounded, recipe="fp8_row")
    with pytest.raises(ValueError, match="not transposed"):
        training.forward(X, rounded, transposed=True)
    with pytest.raises(ValueError, match="must be fp8_e5m2"):
        training.saved_weight(rounded, training.get_recipe("fp8", weight="fp8_e5m2"))
