"""Data parallel training gives what one device does."""

import functools

import jax
import numpy as np
import pytest

from jaxq import training
from tests.oracle import F32
from tests.support import assert_product, normal, run_sharded
from tests.training.test_training import both_passes, operands

pytestmark = pytest.mark.unoptimized

# What the recipe reduces besides the gradients of w and the bias.
AMAXES = {
    "fp8": {"s32[1,1]"},
    "fp8_delayed": {"s32[1,1]", "s32[2]", "s32[]"},
    "fp8_row": {"s32[1,64]", "s32[1,32]"},
    "fp8_block": set(),
    "nvfp4": {"s32[1,1]"},
}


def assert_alike(got, want):
    for each, other in zip(got, want, strict=True):
        assert each.dtype == other.dtype
        assert_product(each, np.asarray(other, np.float64), 1e-5)


@pytest.mark.parametrize(("recipe", "backend"), [*((name, "xla") for name in AMAXES), ("fp8_row", "triton")])
def test_every_recipe(recipe, backend, mesh, put):
    (x, w, g), bias = (each.astype(F32) for each in operands(256, 32, 64)), normal(32, F32)

    def step(state, *arrays):
        return both_passes(*arrays, recipe=recipe, state=state, backend=backend)

    def new_state():
        return training.new_state() if recipe == "fp8_delayed" else None

    want = jax.jit(step)(alone := new_state(), x, w, g, bias)
    with jax.set_mesh(mesh):
        got, sent = run_sharded(step, state := new_state(), put(x, "data"), put(w), put(g, "data"), put(bias))
    assert_alike(got, want)
    assert set(sent) == {f"all-reduce {each}" for each in ("f32[32,64]", "f32[32]", *AMAXES[recipe])}
    if state is not None:
        np.testing.assert_array_equal(state[...], alone[...])


def test_shard_map_by_hand(mesh, put):
    (x, w, g), rows = (each.astype(F32) for each in operands(16, 32, 64)), jax.P("data")
    want = jax.jit(lambda state: both_passes(x, w, g, recipe="fp8_delayed", state=state))(alone := training.new_state())

    @jax.shard_map(mesh=mesh, in_specs=(rows, jax.P(), rows, jax.P()), out_specs=(rows, rows, jax.P()))
    def step(x, w, g, state):
        return both_passes(x, w, g, recipe="fp8_delayed", state=state, axis_name="data")[:3]

    with jax.set_mesh(mesh):
        assert_alike(jax.jit(step)(put(x, "data"), put(w), put(g, "data"), state := training.new_state()), want[:3])
    np.testing.assert_array_equal(state[...], alone[...])


def test_rounded_gradients(put):
    x, w, g = (each.astype(F32) for each in operands(64, 32, 64))
    step = functools.partial(both_passes, recipe=training.get_recipe("nvfp4", hadamard=True))
    assert_alike(jax.jit(step)(put(x, "data"), put(w), put(g, "data"))[:3], jax.jit(step)(x, w, g)[:3])


def test_what_is_not_data_parallel_is_refused(put):
    x, w = normal((2, 96, 128)), normal((128, 128))
    with pytest.raises(ValueError, match=r"w's axis 0 is split over 'model', but must be whole"):
        training.linear(x, put(w, "model"))
    with pytest.raises(ValueError, match=r"x's axis 0, of length 2, would cut its blocks of 4"):
        training.linear(put(x, "data"), w, recipe="fp8_block")
