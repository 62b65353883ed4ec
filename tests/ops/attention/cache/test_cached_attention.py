import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxq
from tests.ops.attention.cache.support import FORMATS, assert_close, attention, filled, rounded
from tests.oracle import BF16, F16, F32
from tests.support import normal

pytestmark = pytest.mark.unoptimized

# The lengths, capacity, KV heads and width; the query tokens, their heads and their type; and the options.
CASES = {
    "everything": (
        ([150, 37, 0], 203, 2, 64),
        (3, 6, F32),
        {"scale": 0.2, "local_window_size": 70, "query_seq_lengths": [2, 3, 1], "sinks": F32([-1, 0, 2, 5, 9, 30])},
    ),
    "one token": (([257, 1], 257, 1, 128), (1, 4, BF16), {}),
    "wide": (([999, 3], 1000, 2, 256), (5, 2, F16), {}),
    "long": (([20011], 20480, 1, 128), (2, 16, BF16), {}),
    "many sequences": ((range(70), 77, 8, 64), (1, 8, BF16), {"local_window_size": 0}),
    "a prompt": (
        ([90, 40, 7], 99, 1, 64),
        (40, 2, F32),
        {"scale": 0.2, "local_window_size": 50, "query_seq_lengths": [40, 33, 0], "sinks": F32([0, 3])},
    ),
}
_ON_A_GPU = {
    "everything": ["fp8", None],
    "one token": FORMATS,
    "wide": ["nvfp4"],
    "long": ["fp8"],
    "many sequences": ["fp8"],
}


@pytest.mark.parametrize(
    ("name", "format", "backend"),
    [
        ("everything", "nvfp4", "xla"),
        ("one token", "fp8", "xla"),
        ("a prompt", "fp8", None),
        pytest.param("everything", "nvfp4", "mosaic", marks=pytest.mark.slow),
        *(pytest.param(name, each, "mosaic", marks=pytest.mark.gpu) for name in _ON_A_GPU for each in _ON_A_GPU[name]),
    ],
)
def test_against_numpy(name, format, backend):
    sizes, (tokens, heads, dtype), options = CASES[name]
    cache = filled(format, *sizes)
    q = normal((len(cache.lengths), tokens, heads, sizes[-1]), dtype, 7)
    got = jaxq.cached_attention(q, cache, backend=backend, **options)
    assert got.dtype == dtype
    # The kernel rounds q to f16, or to bf16 for a bf16 cache.
    tolerance = 5e-3 if dtype == BF16 else 1e-5 if backend == "xla" else 5e-3 if format else 2e-2
    assert_close(got, attention(q, cache, **options), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_operands_far_outside_the_range_of_f16(format):
    for size in (1e-12, 1e12):
        cache, q = filled(format, [257, 1], 257, 1, 128, sizes=(size, size**2)), normal((2, 1, 4, 128), BF16, 7)
        q = (q.astype(F32) / F32(size)).astype(BF16)
        assert_close(jaxq.cached_attention(q, cache, backend="mosaic"), attention(q, cache), 5e-3)


@pytest.mark.parametrize(
    ("name", "backend"),
    [("one token", "xla"), ("a prompt", None), pytest.param("one token", "mosaic", marks=pytest.mark.gpu)],
)
def test_a_sequence_that_has_overflowed_gives_nan(name, backend):
    sizes, (tokens, heads, dtype), options = CASES[name]
    cache = filled("fp8", *sizes)
    q = normal((len(cache.lengths), tokens, heads, sizes[-1]), dtype)
    overflowed = dataclasses.replace(cache, lengths=cache.lengths.at[0].set(cache.capacity + 1))
    before, after = (jaxq.cached_attention(q, each, backend=backend, **options) for each in (cache, overflowed))
    assert np.isnan(after[0]).all()
    np.testing.assert_array_equal(after[1:], before[1:])


@pytest.mark.parametrize(
    ("format", "backend"), [("fp8", "xla"), pytest.param("nvfp4", "mosaic", marks=pytest.mark.gpu)]
)
def test_an_offset_of_the_keys_is_not_rounded(format, backend):
    (k, v), q, counts = normal((2, 2, 9, 2, 64), F32), normal((2, 9, 4, 64), F32, 1), np.int32([9, 4])
    k, sinks = k + 5 * normal((2, 1, 2, 64), F32, 2), F32([0, 1, 2, 3])
    k[1, 4:] = np.nan
    cache = jaxq.KVCache.empty(2, 9, 2, 64, format).centred_on(k, counts).append(k, v, counts, backend=backend)
    centre = np.asarray(cache.centre)
    np.testing.assert_allclose(centre, np.nanmean(k, 1), atol=1e-5)
    np.testing.assert_allclose(cache.dequantize(F32)[0][0], rounded(k[0] - centre[:1], format) + centre[:1], atol=1e-5)
    np.testing.assert_array_equal(cache.centred_on(v, counts).centre, centre)  # Its sequences have begun.
    got = jaxq.cached_attention(q, cache, query_seq_lengths=counts, sinks=sinks, backend=backend)
    assert_close(got, attention(q, cache, query_seq_lengths=counts, sinks=sinks), 5e-3)


def test_the_gradient_in_q():
    cache, (q, direction) = filled("fp8", [257, 1], 257, 1, 128), normal((2, 2, 1, 4, 128), F32)
    _, got = jax.jvp(functools.partial(jaxq.cached_attention, cache=cache), [q], [direction])
    ahead, behind = (attention(np.float64(q) + step * np.float64(direction), cache) for step in (1e-6, -1e-6))
    np.testing.assert_allclose(got, (ahead - behind) / 2e-6, atol=1e-4)


def test_bad_calls():
    cache, q = jaxq.KVCache.empty(2, 4, 2, 16), normal((2, 1, 4, 16))
    for bad in (q[0], q[:1], q[:, :, :3], q[..., :8]):
        with pytest.raises(ValueError, match="a batch of 2, a multiple of 2 heads, and a width of 16"):
            jaxq.cached_attention(bad, cache)
    for name, value in {"scale": 0, "local_window_size": -1, "query_seq_lengths": [2, 1], "sinks": q[0, 0, 0]}.items():
        with pytest.raises(ValueError, match=name):
            jaxq.cached_attention(q, cache, **{name: value})
    with pytest.raises(TypeError, match="pass a KVCache"):
        jaxq.cached_attention(q, (q, q))
