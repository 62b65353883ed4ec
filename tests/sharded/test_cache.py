"""A cache split over its batch and heads."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxq
from tests.ops.attention.cache.support import assert_close, attention, rounded, tokens
from tests.oracle import F32
from tests.support import normal, run_sharded

pytestmark = pytest.mark.unoptimized

SPLIT = jax.P("data", None, "model")


def step(cache, q, k, v, counts, sinks):
    cache = (cache if cache.centre is None else cache.centred_on(k, counts)).append(k, v, counts)
    return cache, jaxq.cached_attention(q, cache, query_seq_lengths=counts, sinks=sinks)


@pytest.mark.parametrize(
    ("kind", "format", "length"),
    [
        ("shard_map", "nvfp4", 3),
        ("shard_map", None, 33),
        ("Explicit", "nvfp4", 3),
        ("Explicit", None, 33),
        ("Auto", "fp8", 3),
    ],
)
def test_a_step_sends_nothing(kind, format, length):
    types = (getattr(AxisType, kind, AxisType.Explicit),) * 2
    mesh = jax.make_mesh((2, 4), ("data", "model"), types, devices=jax.devices("cpu"))
    cache, (k, v) = jaxq.KVCache.empty(2, 40, 4, 16, format), tokens((2, 2, length, 4, 16), F32)
    q, counts, sinks = normal((2, length, 8, 16), F32), np.int32([length, 2]), normal(8, F32)
    cache = cache if format else cache.centred_on(v)
    specs = cache.specs("data", "model"), SPLIT, SPLIT, SPLIT, jax.P("data"), jax.P("model")
    split = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[:2]) if kind == "shard_map" else step
    with jax.set_mesh(mesh):
        (cache, out), sent = run_sharded(split, *jax.device_put((cache, q, k, v, counts, sinks), specs))
    assert not sent
    assert {each.data.shape[:2] for each in cache.value_parts[0].addressable_shards} == {(1, 1)}
    cache = jax.device_get(cache)
    np.testing.assert_array_equal(cache.dequantize(F32)[1][0, :length], rounded(v[0], format))
    assert_close(out, attention(q, cache, query_seq_lengths=counts, sinks=sinks), 1e-5)
