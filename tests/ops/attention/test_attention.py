"""`attention` beside the oracle, and beside JAX's own."""

import functools

import jax
import numpy as np
import pytest

import jaxq
from tests.ops.attention import oracle
from tests.ops.attention.support import CASES, both_passes, error, errors, inputs
from tests.oracle import BF16, F32
from tests.support import assert_same_bits

pytestmark = pytest.mark.unoptimized

_ON_A_CPU = {
    ("everything", "fp8"): (),
    ("everything", None): (),
    ("everything", "nvfp4"): pytest.mark.slow,
    ("no keys", "mxfp4"): pytest.mark.slow,
    ("one query", "mxfp8"): pytest.mark.slow,
}


@pytest.mark.parametrize(("case", "format"), [pytest.param(*key, marks=marks) for key, marks in _ON_A_CPU.items()])
def test_the_reference_is_the_oracle(case, format):
    """A probability that lies on a tie may round either way."""
    assert max((found := errors(case, format, "xla", F32)).values()) < (1e-3 if format else 1e-5), found


def test_it_has_the_conventions_of_jax():
    q, k, v, _ = inputs(40, 50, 4, 2, 16, F32)
    lengths = {"query_seq_lengths": np.int32([40, 21]), "key_value_seq_lengths": np.int32([50, 30])}
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        want = jax.nn.dot_product_attention(q, k, v, local_window_size=(5, 2), **lengths)
    assert error(jaxq.attention(q, k, v, format=None, local_window_size=(5, 2), **lengths), want) < 1e-5
    assert error(jaxq.attention(q[0], k[0], v[0], format=None, local_window_size=(5, 2)), want[0]) < 1e-5


@pytest.mark.parametrize("format", [None, pytest.param("fp8", marks=pytest.mark.gpu)])
def test_padding_reaches_nothing_and_an_empty_row_is_zero(format):
    sizes, options = CASES["everything"]
    run, clean = jax.jit(functools.partial(both_passes, format=format, **options)), inputs(*sizes)
    q, k, v, cotangent = (each.copy() for each in clean)
    q[1, 77:] = cotangent[1, 77:] = k[1, 66:] = v[1, 66:] = np.nan
    jax.tree.map(assert_same_bits, got := run(q, k, v, cotangent), run(*clean))
    assert not np.asarray(got[0], F32)[1, np.r_[:11, 77:150]].any()


def test_fp8_bears_outlier_tokens_and_keys_far_off_centre():
    q, k, v, cotangent = inputs(256, 256, 2, 1, 64, F32)
    k += 30
    k[:, 0] /= 1e3
    q[:, 255] *= 1e4
    k[:, 254] *= 1e4
    v[:, 253] *= 1e3
    want = oracle.attention(q, k, v, cotangent, format=None, local_window_size=(9, 0))[0]
    assert error(jaxq.attention(q, k, v, local_window_size=(9, 0))[:, 10:253], want[:, 10:253]) < 0.04


@pytest.mark.slow
def test_memory_is_linear_in_the_length():
    def temporary_bytes(tokens):
        x = jax.ShapeDtypeStruct((1, tokens, 1, 64), BF16)
        step = jax.jit(functools.partial(both_passes, format=None, backend="xla"))
        return step.lower(x, x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32768) < 5 * temporary_bytes(8192)


def test_empty_arrays():
    q, k, v, _ = inputs(3, 0, 2, 1, 8)
    assert_same_bits(jaxq.attention(q, k, v), np.zeros_like(q))
    assert jaxq.attention(k, q[:, :, :1], q[:, :, :1]).shape == k.shape


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "int4_1x32"}, "takes None or one of: fp8, mxfp8, mxfp4, nvfp4"),
        ({"q": np.zeros((2, 4, 3, 8), BF16)}, "3 heads, which is no multiple of k's 2"),
        ({"q": np.zeros((2, 4, 4, 16), BF16)}, "the same batch and width"),
        ({"v": np.zeros((2, 5, 2, 8), BF16)}, "that of k"),
        ({"v": np.zeros((2, 6, 2, 8), F32)}, "must have one type"),
        ({"key_value_seq_lengths": [6, 7]}, "holds 7, but its values must be from 0 to 6"),
        ({"query_offsets": np.int32([1])}, "one for each sequence"),
        ({"sinks": np.zeros(2, F32)}, "one for each head of q"),
        ({"local_window_size": (3, -1)}, "0 or more"),
        ({"scale": 0}, "positive"),
    ],
)
def test_a_bad_call_is_explained(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxq.attention(**dict(zip("qkv", inputs(4, 6, 4, 2, 8), strict=False)) | change)
