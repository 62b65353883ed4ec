import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxq
from tests.ops.attention.cache.support import FORMATS, rounded, tokens
from tests.oracle import BF16, F16, F32
from tests.support import assert_same_bits


@pytest.mark.unoptimized
@pytest.mark.parametrize(
    ("format", "width", "dtype", "backend"),
    [
        *((format, 48, F32, "xla") for format in FORMATS),
        pytest.param("fp8", 64, F32, "mosaic", marks=pytest.mark.slow),
        pytest.param("nvfp4", 256, BF16, "mosaic", marks=pytest.mark.gpu),
        pytest.param(None, 128, F16, "mosaic", marks=pytest.mark.gpu),
    ],
)
def test_each_sequence_gets_its_real_tokens_until_it_is_full(format, width, dtype, backend):
    append = jax.jit(functools.partial(jaxq.KVCache.append, backend=backend), donate_argnums=0)
    cache, want = jaxq.KVCache.empty(3, 37, 2, width, format), np.zeros((2, 3, 57, 2, width))
    for step, counts in enumerate(np.int32([[19, 0, 5], [17, 19, 1], [19, 3, 0]])):
        new, lengths = tokens((2, 3, 19, 2, width), dtype, step) * dtype(10**step), np.array(cache.lengths)
        for sequence, (length, count) in enumerate(zip(lengths, counts, strict=True)):
            want[:, sequence, length : length + count] = rounded(new[:, sequence], format)[:, :count]
            new[:, sequence, count:] = np.nan
        cache = append(cache, *new, counts)
        np.testing.assert_array_equal(cache.dequantize(F32), want[:, :, :37])
    assert cache.lengths.tolist() == [55, 22, 6]
    assert cache.overflowed.tolist() == [True, False, False]


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_tokens_one_by_one_in_a_loop_are_stored_as_all_at_once(format):
    (k, v), empty = tokens((2, 2, 5, 1, 64)), jaxq.KVCache.empty(2, 8, 1, 64, format)
    k[0, 1], k[1, 2, 0, 3], v[0, 3] = 0, np.inf, 1e30
    steps = k.swapaxes(0, 1)[:, :, None], v.swapaxes(0, 1)[:, :, None]
    got, _ = jax.lax.scan(lambda cache, new: (cache.append(*new), None), empty, steps)
    jax.tree.map(assert_same_bits, got, empty.append(k, v, backend="xla"))


def test_a_donated_cache_is_not_copied():
    cache, k = jaxq.KVCache.empty(2, 4096, 2, 64), tokens((2, 1, 2, 64))
    compiled = jax.jit(jaxq.KVCache.append, donate_argnums=0).lower(cache, k, k).compile()
    assert compiled.memory_analysis().alias_size_in_bytes >= cache.nbytes
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes / 20


def test_sizes():
    caches = [jaxq.KVCache.empty(1, 10, 1, 128, format) for format in FORMATS]
    assert [(each.format, each.capacity, each.nbytes // 20) for each in caches] == [
        ("fp8", 10, 132),
        ("nvfp4", 10, 76),
        (None, 10, 256),
    ]


def test_bad_calls():
    cache, k = jaxq.KVCache.empty(2, 4, 1, 16), tokens((2, 3, 1, 16))
    begun = dataclasses.replace(cache, lengths=np.int32([0, 2]))
    for call, message in [
        (lambda: jaxq.KVCache.empty(1, 0, 1, 16), "capacity is 0"),
        (lambda: jaxq.KVCache.empty(1, 4, 1, 16, "mxfp4"), "a cache takes 'fp8', 'nvfp4'"),
        (lambda: jaxq.KVCache.empty(1, 4, 1, 24, "nvfp4"), "blocks of 16"),
        (lambda: begun.append(k, k), "sequence 1 would have 5 tokens, but the cache's capacity is 4"),
        (lambda: jax.jit(jaxq.KVCache.append)(cache, *tokens((2, 2, 5, 1, 16))), "k has 5 tokens"),
        (lambda: cache.append(k.swapaxes(1, 2), k), r"\[batch, tokens, kv_heads, width\]"),
        (lambda: cache.append(k, k[:, :1]), "v has shape"),
        (lambda: cache.append(k, k, [4, 0]), "counts holds 4"),
        (lambda: cache.append(k, k, [1]), "one for each sequence"),
        (lambda: cache.append(k, k, backend="mosaic"), "width of 64, 128 or 256"),
        (lambda: dataclasses.replace(cache, value_parts=cache.value_parts[:1]).append(k, k), "value_parts holds"),
        (lambda: dataclasses.replace(cache, lengths=np.int32(0)).append(k, k), r"cache.lengths holds int32\[\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
