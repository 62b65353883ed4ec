"""Training on eight devices gives what one device does."""

import functools
import json

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxq import training
from tests import oracle
from tests.oracle import F32
from tests.support import assert_product, assert_same_parts, normal, run_sharded
from tests.training.test_fused import pulled_back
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
    x, w, g = (each.astype(F32) for each in operands(64, 128, 64))
    step = functools.partial(both_passes, recipe=training.get_recipe("nvfp4", hadamard=True))
    assert_alike(
        jax.jit(step)(put(x, "data"), put(w, "model", "data"), put(g, "data", "model"))[:3], jax.jit(step)(x, w, g)[:3]
    )


# The specs of x, of w as [N, K], and of the result.
LAYOUTS = {
    "fsdp": (["data"], [None, "data"], ["data"]),
    "column": (["data"], ["model", "data"], ["data", "model"]),
    "row": (["data", "model"], ["data", "model"], ["data"]),
    "both on N": (["data"], [("model", "data"), None], ["data", "model"]),
    "x is sliced": ([], [None, "model"], []),
}
RECIPES = {"weight only": training.get_recipe("fp8_row", activation=None)}


@pytest.mark.parametrize(
    ("recipe", "layout", "transposed", "kind"),
    [
        ("fp8", "x is sliced", False, "Explicit"),
        ("fp8_delayed", "fsdp", True, "Explicit"),
        ("fp8_row", "row", True, "Explicit"),
        ("fp8_block", "both on N", False, "Explicit"),
        ("weight only", "row", True, "Explicit"),
        ("fp8_row", "column", False, "Auto"),
        ("nvfp4", "row", True, "Auto"),
    ],
)
def test_split_weights(recipe, layout, transposed, kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType[kind],) * 2, devices=jax.devices("cpu")[:4])
    sizes = (256, 512, 256) if recipe == "fp8_block" else (64, 128, 64)
    (x, w, g), bias = (each.astype(F32) for each in operands(*sizes)), normal(sizes[1], F32)
    x_spec, w_spec, y_spec = LAYOUTS[layout]
    w, w_spec = (w.T, w_spec[::-1]) if transposed else (w, w_spec)

    def step(state, *arrays):
        return both_passes(*arrays, recipe=RECIPES.get(recipe, recipe), transposed=transposed, state=state)

    def new_state():
        return training.new_state() if recipe == "fp8_delayed" else None

    want = jax.jit(step)(alone := new_state(), x, w, g, bias)
    with jax.set_mesh(mesh):
        placed = jax.device_put([x, w, g, bias], [jax.P(*each) for each in (x_spec, w_spec, y_spec, x_spec[:1])])
        got, sent = run_sharded(step, state := new_state(), *placed)
    assert_alike(got, want)
    assert got[2].sharding.is_equivalent_to(placed[1].sharding, 2)
    if state is not None:
        np.testing.assert_array_equal(state[...], alone[...])
    if x_spec:
        large = [each.split("[")[0] for each in sent if np.prod(json.loads(each[each.index("[") :])) >= w.size // 8]
        assert [each for each in large if each != "all-reduce f32"] in (
            ["all-gather u8"] * gathers + ["reduce-scatter f32"] for gathers in (1, 2)
        )


def test_the_quantized_weight_of_a_split_one(put):
    w = operands(1, 32, 64)[1]
    q = training.quantized_weight(put(w.T, "model", "data"), "fp8_row", transposed=True)
    assert_same_parts(q, oracle.quantize(w, "fp8_row"))
    assert q.codes.sharding.spec == jax.P("data", "model")


@pytest.mark.parametrize(
    ("x_spec", "w_spec", "message"),
    [
        (["data"], [], "x's axis 0, of length 2, would cut its blocks of 4"),
        ([], ["model"], "w's axis 0, of length 128, would cut its blocks of 128"),
        (["data"], [("data", "model")], r"must come last, as in \('model', 'data'\)"),
        ([None, None, "model"], ["model"], "only one of them"),
    ],
)
def test_splits_that_are_refused(x_spec, w_spec, message, put):
    with pytest.raises(ValueError, match=message):
        training.linear(put(normal((2, 96, 128)), *x_spec), put(normal((128, 128)), *w_spec), recipe="fp8_block")


def test_fused_casts():
    """Under FSDP and tensor parallelism."""
    x, w, _ = (each.astype(F32) for each in operands(8, 32, 16))
    arrays = x.reshape(2, 4, 16), 1 + normal(16, F32) / 4, w / 4, w.T
    specs = jax.P("data"), jax.P(), jax.P("model", "data"), jax.P("data", "model")

    def mlp(x, scale, w, down):
        return training.linear(training.swiglu(training.rms_norm(x, scale), w, w), down)

    step = jax.jit(lambda *arrays: pulled_back(mlp, arrays[0], *arrays))
    want = step(*arrays)
    for kind in (AxisType.Explicit, AxisType.Auto):
        with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu")[:4])):
            assert_alike(step(*jax.device_put(arrays, specs)), want)
