"""The habits that a QArray shares with arrays. None of them changes a value."""

import functools

import jax
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.oracle import F32
from tests.support import assert_product, every_backend, normal

pytestmark = pytest.mark.unoptimized


def quantized(format, shape, seed=0):
    """By the oracle, so that nothing compiles."""
    q = oracle.quantize((1 + seed) * normal(shape, F32, seed), format)
    return jaxq.QArray.from_parts(q.codes, q.scales, format, global_scale=q.global_scale)


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "fp8_32x32"])
@pytest.mark.parametrize("axes", [0, 1])
def test_indexing(format, axes):
    q = quantized(format, (3, 70, 32))
    q, values = q.per_member(axes) if axes else q, oracle.decode(q)
    rows = [] if q.format.block[0] == 32 else [np.s_[1, -3], np.s_[:, 5], np.s_[::2, np.array([9, 2])]]
    for index in [-1, np.s_[1:], np.array([[2, 0]]), np.s_[0, 32:], *rows]:
        q[index].check()
        np.testing.assert_array_equal(oracle.decode(q[index]), values[index])
    assert [(each.shape, each.dtype) for each in q] == [((70, 32), q.source_dtype)] * 3


@pytest.mark.parametrize("index", [3, np.s_[0, 0, 0], np.s_[..., 0], np.s_[0, 1], np.s_[:, 16:], np.ones(3, bool)])
def test_an_index_that_would_cut_or_miss_is_refused(index):
    with pytest.raises(IndexError):
        quantized("fp8_32x32", (3, 70, 32))[index]


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_stack_that_shares_a_scale_is_scanned(format):
    q = quantized(format, (2, 4, 32))
    members = jax.lax.scan(lambda _, member: (None, member), None, q.per_member())[1]
    np.testing.assert_array_equal(oracle.decode(members), oracle.decode(q))


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "mxfp4", "fp8_32x32"])
def test_joining(format):
    parts = [quantized(format, (2, rows, 32), seed) for seed, rows in enumerate((32, 5))]
    (joined := jaxq.concatenate(parts)).check()
    np.testing.assert_array_equal(oracle.decode(joined), np.concatenate(list(map(oracle.decode, parts)), 1))


@pytest.mark.slow
@every_backend
def test_joined_nvfp4_weights_are_multiplied(backend):
    x, parts = normal((4, 128)), [quantized("nvfp4", (64, 128), seed) for seed in range(2)]
    want = x.astype(np.float64) @ np.concatenate(list(map(oracle.decode, parts))).T
    assert_product(jaxq.linear(x, jaxq.concatenate(parts), backend=backend), want, 1e-4)


def test_what_cannot_be_joined():
    blocks = functools.partial(quantized, "fp8_32x32")
    for parts, message in [([blocks((5, 32))] * 2, "last part"), ([blocks((32, 32)), blocks((32, 64))], "only in")]:
        with pytest.raises(ValueError, match=message):
            jaxq.concatenate(parts)
