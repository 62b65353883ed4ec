"""Delayed scaling under Flax's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxq
from tests.oracle import F32
from tests.support import assert_same_bits, normal

pytestmark = pytest.mark.unoptimized

X = normal((8, 32), F32)


def make(recipe="fp8_delayed"):
    stack = nnx.vmap(lambda key: nnx.LinearGeneral(32, 32, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0)))
    return jaxq.nnx.train_model(stack, recipe)


def loss(stack, x):
    return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, stack).sum()


@nnx.jit
def step(stack, x):
    gradients = nnx.grad(loss)(stack, x)
    jaxq.nnx.advance(stack)
    return gradients["kernel"][...]


def arrays(model):
    return jax.tree.map(lambda leaf: leaf[...], nnx.state(model))


def in_vmap():
    layer = nnx.vmap(lambda key: jaxq.nnx.LinearGeneral(32, 32, recipe="fp8_delayed", rngs=nnx.Rngs(key)))
    return layer(jax.random.split(jax.random.key(0)))


@pytest.mark.parametrize("build", [make, nnx.jit(make), in_vmap], ids=["converted", "in jit", "in vmap"])
def test_each_layer_of_a_scan_has_its_own_history(build):
    step(stack := build(), X)
    latest = np.asarray(stack.scaling[..., 1])
    assert latest[:, 1].tolist() == np.abs(stack.kernel[...]).max((1, 2)).tolist()
    assert (latest[0, 0], latest[1, 2]) == (np.abs(X).max(), 1)
    assert not stack.scaling[..., 0].any()


def test_a_clone_has_its_own_history_and_a_merge_shares_it():
    step(stack := make(), X)
    before, clone, merged = stack.scaling[...], nnx.clone(stack), nnx.merge(*nnx.split(stack))
    assert_same_bits(clone.scaling[...], before)
    step(clone, 2 * X)
    assert_same_bits(stack.scaling[...], before)
    step(merged, 2 * X)
    assert_same_bits(stack.scaling[...], clone.scaling[...])


@pytest.mark.parametrize("how", ["merge", "update"])
def test_a_run_resumes_from_orbax_into_an_abstract_model(how, tmp_path):
    step(first := make(), 8 * X)
    second = nnx.eval_shape(make)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", arrays(first))
        checkpointer.wait_until_finished()
        here = jax.sharding.make_single_device_sharding(jax.devices()[0])
        target = jax.tree.map(lambda each: each.update(sharding=here), nnx.state(second))
        state = checkpointer.restore(tmp_path / "state", target)
    if how == "merge":
        second = nnx.merge(nnx.graphdef(second), state)
    else:
        nnx.update(second, state)
    assert_same_bits(step(second, X), step(first, X))
    assert_same_bits(second.scaling[...], first.scaling[...])


def test_a_state_of_arrays_is_differentiated_without_its_history():
    step(stack := make(), X / 64)  # That history would saturate.
    gradient = jax.jit(jax.grad(lambda state: loss(nnx.merge(nnx.graphdef(stack), state), X)))(arrays(stack))
    assert_same_bits(gradient["kernel"][...], step(make(), X))


@pytest.mark.slow
def test_each_layer_of_a_stack_has_its_own_keys():
    stack = make(jaxq.training.get_recipe("mxfp8", stochastic=True))
    assert not jnp.array_equal(step(stack, X), step(stack, X))
    assert not jnp.array_equal(*jax.random.key_data(stack.rngs.default.key[...]))
