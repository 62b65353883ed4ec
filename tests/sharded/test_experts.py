"""Experts that are split between eight devices train as they do on one."""

import functools

import jax
import numpy as np
import pytest

from jaxq import training
from tests.oracle import F32
from tests.support import normal, run_sharded

pytestmark = pytest.mark.unoptimized

X, G = normal((2, 32, 128))
WEIGHTS, BIASES = np.abs(normal((32, 2), F32)), list(normal((3, 8, 128), F32))
STACKS = list(normal((3, 8, 128, 128), F32) / 11)
IDS = np.int32([[0, 1], [1, 7], [-1, 1], [4, 0]] * 8)  # Every token visits the first device, and none the second.
BOTH = ("data", "model")


def both_passes(layer, g, ids, *trained):
    y, pull_back = jax.vjp(functools.partial(layer, ids), *trained)
    return jax.tree.leaves((y, pull_back(g)))


def layer(ids, x, weights, stacks, biases, **options):
    return training.moe(x, *stacks, ids, weights, biases=biases, **options)


@functools.cache
def on_one_device():
    return jax.jit(functools.partial(both_passes, functools.partial(layer, recipe=None)))(
        G, IDS, X, WEIGHTS, STACKS, BIASES
    )


def exchanged(layer, put, tokens, experts, tolerance):
    arrays = jax.tree.map(lambda each: put(each, tokens), (G, IDS, X, WEIGHTS))
    trained = jax.tree.map(lambda each: put(each, experts), (STACKS, BIASES))
    got, sent = run_sharded(functools.partial(both_passes, layer), *arrays, *trained)
    for ours, theirs in zip(got, on_one_device(), strict=True):
        assert np.linalg.norm(np.ravel(F32(ours) - F32(theirs))) < tolerance * np.linalg.norm(np.ravel(F32(theirs)))
    assert not any(F32(each)[2:4].any() for each in got[3:])
    return sent


def test_tokens_travel_as_fp8(put):
    sent = exchanged(layer, put, BOTH, BOTH, 0.08)
    assert all(each.startswith("all-to-all") for each in sent)
    assert sent.count("all-to-all u8[1,4,128]") == 2 * 8  # x and g, in a piece for each device.


def test_inside_shard_map_beside_data_parallelism(mesh, put):
    specs = *[jax.P(BOTH)] * 3, *[jax.P("model")] * 2
    shard = functools.partial(layer, recipe=None, axis_name="model")
    exchanged(jax.shard_map(shard, mesh=mesh, in_specs=specs, out_specs=jax.P(BOTH)), put, BOTH, "model", 0.01)


def test_experts_on_an_axis_that_the_tokens_lack_too(put):
    exchanged(functools.partial(layer, recipe=None), put, "model", BOTH, 0.01)


def test_no_tokens(put):
    tokens, stacks = [put(each[:0], BOTH) for each in (G, IDS, X, WEIGHTS)], [put(each, BOTH) for each in STACKS]
    gradients = jax.jit(functools.partial(both_passes, layer))(*tokens, stacks, None)[3:]
    assert [(each.shape, F32(each).any()) for each in gradients] == [(each.shape, False) for each in STACKS]


def test_experts_cannot_be_split_within(put):
    with pytest.raises(ValueError, match="axis 1 is split over 'model', but must be whole"):
        layer(IDS, X, WEIGHTS, [put(each, None, "model") for each in STACKS], None)
