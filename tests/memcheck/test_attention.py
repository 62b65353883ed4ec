"""Attention's kernels, with tokens that fill no tile."""

import functools

import jax
import pytest

from tests.ops.attention import oracle
from tests.ops.attention.support import both_passes, error, inputs
from tests.oracle import F32

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("format", "width"), [("fp8", 64), (None, 128)])
def test_both_passes(format, width):
    arrays = inputs(131, 197, 2, 1, width)
    options = {"format": format, "local_window_size": (150, 70), "sinks": F32([0, 1])}
    got = jax.jit(functools.partial(both_passes, backend="mosaic", **options))(*arrays)
    assert max(error(*pair) for pair in zip(got, oracle.attention(*arrays, **options), strict=True)) < 0.01
