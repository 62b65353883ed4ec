"""The Mosaic kernels beside the oracle."""

import functools

import jax
import numpy as np
import pytest

import jaxq
from tests.ops.attention import oracle
from tests.ops.attention.support import CASES, TOLERANCES, assert_kernels_agree, error, errors, inputs
from tests.oracle import BF16, F16, F32
from tests.runtime.test_dispatch import on
from tests.support import assert_same_bits


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_fp8(case):
    sizes, options = CASES[case]
    arrays = inputs(*sizes)
    got = jaxq.attention(*arrays[:3], backend="mosaic", **options)
    assert error(got, oracle.attention(*arrays, format="fp8", **options)[0]) < TOLERANCES["out"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "format", "dtype"),
    [
        ("everything", "fp8", BF16),
        ("everything", None, F16),
        ("window", None, BF16),
        ("many tiles", None, BF16),
        ("causal", "nvfp4", BF16),
        ("no keys", "mxfp4", F32),
        ("one query", "mxfp8", BF16),
    ],
)
def test_both_passes(case, format, dtype):
    assert_kernels_agree(errors(case, format, "mosaic", dtype), format)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128])
def test_outlier_keys_in_some_tiles_and_queries_that_see_none(width):
    q, k, v, cotangent = inputs(400, 640, 2, 1, width)
    k[:, [130, 141, 500]] *= BF16(40)
    q /= BF16(16)
    options = {"is_causal": True, "query_offsets": np.int32([240, -300])}
    got = jaxq.attention(q, k, v, backend="mosaic", **options)
    assert error(got, oracle.attention(q, k, v, cotangent, format="fp8", **options)[0]) < TOLERANCES["out"]


@pytest.mark.gpu
def test_a_long_fp8_sum_does_not_drift():
    """Left to the tensor cores, each addition would be cut short towards zero."""
    q, k = np.zeros((1, 1, 1, 128), BF16), np.zeros((1, 2**17, 1, 128), BF16)
    assert error(jaxq.attention(q, k, k + np.ones((), BF16), backend="mosaic"), np.ones(q.shape)) < 0.004


@pytest.mark.gpu
def test_vmap():
    q, k, v, _ = inputs(130, 130, 2, 1, 64)
    attend = functools.partial(jaxq.attention, format=None, is_causal=True, backend="mosaic")
    assert_same_bits(jax.vmap(attend)(q, k, v), attend(q, k, v))


@pytest.mark.parametrize(
    ("width", "dtype", "backend", "reason"),
    [(128, BF16, "mosaic", ""), (512, BF16, "xla", "up to 256 wide"), (128, F32, "xla", "would round float32")],
)
def test_explain(width, dtype, backend, reason):
    x = jax.ShapeDtypeStruct((1, 256, 2, width), dtype)
    with on("NVIDIA H100 80GB HBM3"):
        (choice,) = jaxq.explain(jaxq.attention, x, x, x, format=None).choices
    if jax.__version_info__ < (0, 11):
        backend, reason = "xla", "needs jax 0.11"
    assert choice.backend == backend
    assert reason in choice.passed_over.get("mosaic", "")
