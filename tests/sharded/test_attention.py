"""Attention split over its batch and heads."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxq
from tests.ops.attention import oracle
from tests.ops.attention.support import both_passes, error, inputs
from tests.oracle import F32
from tests.support import normal, run_sharded

pytestmark = pytest.mark.unoptimized

SPLIT, LENGTHS, SINKS = jax.P("data", None, "model"), np.int32([24, 9]), normal(8, F32)


def assert_right(got, arrays, format):
    want = oracle.attention(*arrays, format=format, is_causal=True, key_value_seq_lengths=LENGTHS, sinks=SINKS)
    assert max(error(*pair) for pair in zip(got, want, strict=True)) < 1e-3


def test_under_shard_map(mesh, put):
    @functools.partial(jax.shard_map, mesh=mesh, out_specs=SPLIT)
    def attend(q, k, v, sinks, lengths):
        return jaxq.attention(q, k, v, is_causal=True, key_value_seq_lengths=lengths, sinks=sinks)

    def step(q, k, v, cotangent, sinks, lengths):
        out, pull_back = jax.vjp(lambda *values: attend(*values, lengths), q, k, v, sinks)
        return out, *pull_back(cotangent)

    arrays = inputs(24, 24, 8, 4, 16, F32)
    got, sent = run_sharded(step, *(put(each, *SPLIT) for each in arrays), put(SINKS, "model"), put(LENGTHS, "data"))
    assert_right(got, arrays, "fp8")
    assert sent == ["all-reduce f32[2]"]  # The sinks' gradient.


@pytest.mark.parametrize("kv_heads", [1, 4])
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_on_a_mesh(kind, kv_heads):
    mesh = jax.make_mesh((2, 4), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu"))
    arrays, kv = inputs(24, 24, 8, kv_heads, 16, F32), SPLIT if kv_heads > 1 else jax.P("data")
    step = functools.partial(both_passes, format=None, is_causal=True, key_value_seq_lengths=LENGTHS)
    with jax.set_mesh(mesh):
        got, sent = run_sharded(step, *jax.device_put((*arrays, SINKS), (SPLIT, kv, kv, SPLIT, jax.P())))
    assert_right(got, arrays, None)
    assert not any("[1,24" in each for each in sent) or kv_heads == 1
    assert got[0].sharding.is_equivalent_to(jax.NamedSharding(mesh, SPLIT), 4)
