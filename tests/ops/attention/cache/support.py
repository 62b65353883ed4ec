"""A cache with tokens in it, and attention over it in NumPy."""

import dataclasses
import functools

import jax
import numpy as np

import jaxq
from tests import oracle
from tests.oracle import BF16, F32
from tests.support import normal

FORMATS = "fp8", "nvfp4", None


def rounded(x, format):
    """In float64, and one token of one head at a time."""
    if format != "nvfp4":
        return (oracle.quantize(x, "fp8_row").exact if format else x.astype(BF16)).astype(np.float64)
    return np.apply_along_axis(lambda row: oracle.quantize(row[None], format).exact[0], -1, x).astype(np.float64)


def tokens(shape, dtype=BF16, seed=0):
    """Of sizes that differ as a model's do."""
    return (normal(shape, F32, seed) * np.exp(normal((*shape[:-1], 1), F32, seed + 1) / 2)).astype(dtype)


def filled(format, lengths, capacity, kv_heads, width, *, sizes=(1, 1)):
    """With NaN past each length, as after tokens were forgotten."""
    shape, lengths = (len(lengths), capacity, kv_heads, width), np.int32(lengths)
    is_real = (np.arange(capacity) < lengths[:, None])[..., None, None]
    k, v = (np.where(is_real, tokens(shape, F32, seed) * F32(size), np.nan) for seed, size in enumerate(sizes))
    cache = _appended(format, k.astype(F32), v.astype(F32))
    return dataclasses.replace(cache, lengths=jax.numpy.asarray(lengths))


@functools.partial(jax.jit, static_argnums=0)
def _appended(format, k, v):
    return jaxq.KVCache.empty(*k.shape, format).append(k, v)


def attention(q, cache, *, scale=None, local_window_size=np.inf, query_seq_lengths=None, sinks=None):
    q, out = np.asarray(q).astype(np.float64), np.zeros(q.shape)
    keys, values = (oracle.decode(x) if cache.format else np.float64(x) for x in (cache.keys, cache.values))
    keys += 0 if cache.centre is None else np.asarray(cache.centre)[:, :, None]
    lengths = np.asarray(cache.lengths)
    for batch, token, head in np.ndindex(q.shape[:3]):
        count = q.shape[1] if query_seq_lengths is None else query_seq_lengths[batch]
        if token < count and (position := lengths[batch] - count + token) >= 0:
            seen = batch, head * keys.shape[1] // q.shape[2], slice(max(0, position - local_window_size), position + 1)
            scores = keys[seen] @ q[batch, token, head] * (scale or q.shape[3] ** -0.5)
            sink = -np.inf if sinks is None else float(sinks[head])
            out[batch, token, head] = np.exp(scores - np.logaddexp.reduce([*scores, sink])) @ values[seen]
    return out


def assert_close(got, want, tolerance):
    """Each query's result, as a vector. One that should be zero must be."""
    errors, sizes = (np.linalg.norm(each, axis=-1) for each in (np.asarray(got).astype(np.float64) - want, want))
    assert got.shape == want.shape
    assert (errors <= tolerance * sizes).all(), np.max(errors / np.maximum(sizes, 1e-300))
