"""`training.linear`: its three products against float64 ones of the oracle's rounding, and its state."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq import training
from tests import oracle
from tests.oracle import BF16, F32
from tests.support import assert_product, assert_same_bits, assert_same_parts, exact_product, exactly_summable, normal

pytestmark = pytest.mark.unoptimized

# The formats of x, w and g, and of x in the product that gives w's gradient.
FP8 = {
    "fp8": ("fp8", "fp8", "fp8", "fp8"),
    "fp8_delayed": ("fp8", "fp8", "fp8_e5m2", "fp8"),
    "fp8_row": ("fp8_row",) * 4,
    "fp8_block": ("fp8_1x128", "fp8_128x128", "fp8_1x128", "fp8_128x128"),
}


def operands(m, n, k):
    """Rows and columns of unlike magnitudes, so that a misplaced scale shows."""
    return [
        (normal(shape, F32, seed) * np.outer(*(np.linspace(0.3, 2, side, dtype=F32) for side in shape))).astype(dtype)
        for seed, (shape, dtype) in enumerate((((m, k), BF16), ((n, k), F32), ((m, n), BF16)))
    ]


def both_passes(x, w, g, bias=None, **options):
    if training.get_recipe(options["recipe"]).history:
        options.setdefault("state", training.new_state())
    y, pull_back = jax.vjp(functools.partial(training.linear, **options), x, w, bias)
    return y, *pull_back(jnp.asarray(g))


def rounded(values, name):
    return oracle.quantize(np.ascontiguousarray(values), name).exact


@pytest.mark.parametrize("shape", [(132, 40, 134), pytest.param((1024, 768, 640), marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize("backend", ["xla", "triton", pytest.param(None, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recipe", FP8)
def test_fp8_recipes(recipe, backend, shape):
    (x, w, g), bias, (for_x, for_w, for_g, for_saved) = operands(*shape), normal(shape[1], F32), FP8[recipe]
    y, dx, dw, dbias = jax.jit(functools.partial(both_passes, recipe=recipe, backend=backend))(x, w, g, bias)
    tolerance = 1e-5 if backend else 1e-3
    assert (y.dtype, dx.dtype, dw.dtype) == (BF16, BF16, F32)
    assert_product(y, exact_product(rounded(x, for_x), rounded(w, for_w), bias), tolerance)
    assert_product(dx, exact_product(rounded(g, for_g), rounded(w.T, for_w)), tolerance)
    assert_product(dw, exact_product(rounded(g.T, for_g), rounded(x.T, for_saved)), tolerance)
    assert_product(dbias, g.astype(np.float64).sum(0), 1e-5)


@pytest.mark.parametrize("recipe", ["mxfp6", "mxfp4", "nvfp4"])
def test_emulated_recipes(recipe):
    x, w, g = operands(24, 40, 128)
    y, dx, dw, _ = jax.jit(functools.partial(both_passes, recipe=recipe))(x, w, g)
    scale = np.exp2(np.ceil(np.log2(np.abs(w).max() / 2688))) if recipe == "nvfp4" else None
    rounded_x, rounded_w = rounded(x, recipe), oracle.quantize(w, recipe, scale=scale).exact
    np.testing.assert_array_equal(oracle.decode(training.quantized_weight(w, recipe)), rounded_w)
    assert_product(y, exact_product(rounded_x, rounded_w), 1e-5)
    assert_product(dx, exact_product(g, rounded_w.T.astype(BF16)), 1e-5)
    assert_product(dw, exact_product(g.T, rounded_x.T.astype(BF16)), 1e-5)


@pytest.mark.parametrize(
    ("recipe", "backend"),
    [
        ("fp8_row", "xla"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in (("fp8_block", "triton"), ("nvfp4", "xla"))),
    ],
)
def test_a_transposed_weight(recipe, backend):
    (x, w, g), bias = operands(24, 40, 144), normal(40, F32)
    passes = functools.partial(both_passes, recipe=recipe, backend=backend)
    y, dx, dw, dbias = jax.jit(functools.partial(passes, transposed=True))(x, w.T, g, bias)
    want = jax.jit(passes)(x, w, g, bias)
    assert_same_bits(dbias, want[3])
    for got, other in ((y, want[0]), (dx, want[1])):
        if recipe == "nvfp4" and jax.default_backend() == "gpu":  # XLA's order of summation depends on the layout.
            np.testing.assert_allclose(np.float32(got), np.float32(other), rtol=2**-7, atol=1e-5)
        else:
            assert_same_bits(got, other)
    assert_product(dw.T, np.asarray(want[2], np.float64), 1e-6)
    if recipe in ("fp8_row", "fp8_block"):
        assert_same_parts(training.quantized_weight(w.T, recipe, transposed=True), oracle.quantize(w, FP8[recipe][1]))


@pytest.mark.parametrize(
    "name", ["fp8_row", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fp8_block", "nvfp4", "int4_1x32"))]
)
def test_rounding_only_the_weight(name):
    (x, w, g), recipe = operands(24, 40, 128), training.get_recipe(name, activation=None)
    y, dx, dw, _ = jax.jit(functools.partial(both_passes, recipe=recipe))(x, w, g)
    scale = np.exp2(np.ceil(np.log2(np.abs(w).max() / 2688))) if name == "nvfp4" else None
    want = oracle.quantize(w, recipe.weight.name, scale=scale)
    assert_same_parts(training.quantized_weight(w, recipe), want)
    assert_product(y, exact_product(x, want.exact), 1e-5)
    assert_product(dx, exact_product(g, want.values(BF16).T), 1e-5)
    assert_product(dw, exact_product(g.T, x.T), 1e-5)


@pytest.mark.parametrize("recipe", ["fp8_delayed", "mxfp8"])
@pytest.mark.slow
def test_a_policy_can_keep_the_rounded_operands(recipe):
    x, w, g = operands(8, 16, 32)
    policy = jax.checkpoint_policies.save_only_these_names(*training.SAVED_NAMES)
    state = training.new_state() if recipe == "fp8_delayed" else None
    layer = jax.checkpoint(functools.partial(training.linear, recipe=recipe, state=state), policy=policy)

    @jax.jit
    def gradients(x, w):
        pull_back = jax.vjp(layer, x, w)[1]
        kept = [each for each in jax.tree.leaves(pull_back) if each.size in (x.size, w.size)]
        assert [each.dtype.itemsize for each in kept] == [1, 1]
        return pull_back(jnp.asarray(g))

    got = gradients(x, w)
    jax.tree.map(assert_same_bits, got, jax.jit(functools.partial(both_passes, recipe=recipe))(x, w, g)[1:3])


@pytest.mark.slow
def test_nvfp4_pretraining_has_one_weight_in_both_passes_and_no_bias():
    x, w, g = operands(32, 48, 64)
    passes = jax.jit(lambda g, key: both_passes(x, w, g, recipe="nvfp4_pretraining", key=key)[1:3])
    rounded_w = oracle.decode(training.quantized_weight(w, "nvfp4_pretraining"))
    assert_product(passes(np.eye(32, 48, dtype=BF16), jax.random.key(0))[0], rounded_w[:32], 1e-6)
    samples = [passes(g, key) for key in jax.random.split(jax.random.key(1), 200)]
    dx, dw = (np.float64(each).mean(0) for each in zip(*samples, strict=True))
    assert_product(F32(dx), exact_product(g, rounded_w.T), 0.02)
    assert_product(F32(dw), exact_product(g.T, rounded(x, "nvfp4").T), 0.04)


def test_stacked_states():
    recipe, states = training.get_recipe("fp8_delayed", history=2), np.arange(27, dtype=F32).reshape(3, 3, 3)

    @jax.jit
    def step(states):
        after = training.advanced(training.recorded(states, jnp.full((3, 3), 10, F32)))
        return after, training.scales_of(after, recipe)

    after, scales = step(states)
    want = np.stack([np.zeros((3, 3)), np.maximum(states[..., 0], 10), states[..., 1]], -1)
    np.testing.assert_array_equal(after, want)
    np.testing.assert_allclose(scales, want.max(-1) / [448, 448, 57344], rtol=1e-7)


@pytest.mark.parametrize("recipe", [*FP8, training.get_recipe("mxfp4", hadamard=True)], ids=[*FP8, "mxfp4"])
@pytest.mark.slow
def test_tiny_gradients_keep_their_precision(recipe):
    x, w, g = operands(32, 32, 64)
    passes = jax.jit(functools.partial(both_passes, recipe=recipe))
    for large, tiny in zip(passes(x, w, g)[1:3], passes(x, w, g * BF16(2.0**-80))[1:3], strict=True):
        assert large.any()
        assert_same_bits(tiny * 2.0**80, large)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "hadamard"), [("mxfp4", True), ("nvfp4", False)])
def test_stochastic_gradients_are_unbiased(name, hadamard):
    (x, w, g), recipe = operands(8, 8, 32), training.get_recipe(name, stochastic=True, hadamard=hadamard)
    x, g, draws = x.astype(F32), g.astype(F32), 4000
    keys = jax.random.split(jax.random.key(0), draws)
    sampled = jax.jit(jax.vmap(lambda key: both_passes(x, w, g, recipe=recipe, key=key, backend="xla")[1:3]))(keys)
    wanted = g @ oracle.decode(training.quantized_weight(w, name)), g.T @ rounded(x, name)
    for samples, want in zip(map(np.asarray, sampled), wanted, strict=True):
        errors = (samples.mean(0, np.float64) - want) / (samples.std(0) / draws**0.5 + 1e-6)
        assert np.abs(errors).max() < 4.5  # Standard errors.


@pytest.mark.parametrize("recipe", ["fp8", "fp8_block", "nvfp4"])
def test_only_rounded_operands_are_saved(recipe):
    x, w = jax.ShapeDtypeStruct((512, 256), BF16), jax.ShapeDtypeStruct((128, 256), BF16)
    pull_back = jax.eval_shape(lambda x, w: jax.vjp(functools.partial(training.linear, recipe=recipe), x, w)[1], x, w)
    assert sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(pull_back)) < 1.01 * (x.size + w.size)


def test_an_empty_batch():
    x, w, g = operands(0, 8, 32)
    for recipe in ("fp8_delayed", "fp8_row", "nvfp4"):
        assert_same_bits(jax.jit(functools.partial(both_passes, recipe=recipe))(x, w, g)[2], np.zeros_like(w))


def test_a_padding_row_leaves_real_rows_alone():
    """The scales for w's gradient span the tokens, so that one needs the padding set to zero."""
    x, w, g = exactly_summable((4, 32)), exactly_summable((16, 32), 1), exactly_summable((4, 16), 2)
    passes = jax.jit(functools.partial(both_passes, recipe="fp8_row"))
    want = passes(x[:3], w, g[:3])[:3]
    np.testing.assert_array_equal(want[2], g[:3].T @ x[:3])
    for padding in (np.nan, 1e30, 0):
        x[3] = g[3] = padding
        y, dx, dw, _ = jax.block_until_ready(passes(x, w, g))
        jax.tree.map(assert_same_bits, (y[:3], dx[:3]), want[:2])
    assert_same_bits(dw, want[2])


def loss(w, x, state):
    """The gradient that reaches the layer is twice its input."""
    return (training.linear(x, w, recipe="fp8_delayed", state=state) * 2 * x).sum()


BATCHES = np.array([5, 3], F32)[:, None, None] * np.ones((2, 4, 8), F32)
USES = {
    "accumulated": lambda w, state: sum(jax.grad(loss)(w, x, state) for x in BATCHES),
    "used twice": jax.grad(lambda w, state: sum(loss(w, x, state) for x in BATCHES)),
    "scanned": jax.grad(lambda w, state: jax.lax.map(lambda x: loss(w, x, state), BATCHES).sum()),
    "recomputed in a scan": jax.grad(
        lambda w, state: jax.lax.map(lambda x: jax.checkpoint(loss)(w, x, state), BATCHES).sum()
    ),
}


@pytest.mark.parametrize("use", USES)
def test_a_step_records_its_largest_amax(use):
    state = training.new_state()
    jax.jit(USES[use])(np.eye(8, dtype=F32), state)
    training.advance(state)
    np.testing.assert_array_equal(state[...][:, :3], [[0, 5, 0], [0, 1, 0], [0, 10, 0]])


def test_recomputation_and_resuming_change_nothing():
    def run(step, state, amaxes):
        for amax in amaxes:
            yield step(normal((8, 8), F32), amax * np.linspace(-0.7, 1, 32, dtype=F32).reshape(4, 8), state)
            training.advance(state)

    plain, recomputed = (jax.jit(jax.value_and_grad(each)) for each in (loss, jax.checkpoint(loss)))
    state, other = training.new_state(), training.new_state()
    want = list(run(plain, state, (1, 8, 2)))
    got = list(run(recomputed, other, (1, 8)))
    stored, other = np.asarray(other[...]), training.new_state()
    other[...] = stored
    got += run(recomputed, other, (2,))
    jax.tree.map(assert_same_bits, (got, other[...]), (want, state[...]))
    assert state[0, :5].tolist() == [0, 2, 8, 1, 0]


def test_a_history_sets_the_scale_and_forgets_overflow(backend):
    state = jax.new_ref(jnp.zeros((3, 17), F32).at[:, 16].set(np.array([2, 1, 1], F32)))
    x, w = np.array([[1, 7]], F32), np.eye(2, dtype=F32)
    y = both_passes(x, w, np.full((1, 2), np.inf, F32), recipe="fp8_delayed", state=state, backend=backend)[0]
    np.testing.assert_allclose(y, [[1, 2]], rtol=1e-6)
    training.advance(state)
    assert state[...].max(1).tolist() == [7, 1, 1]


def test_each_examples_gradient():
    x, w, g = operands(3, 8, 32)
    got = jax.jit(jax.vmap(lambda x, g: both_passes(x, w, g, recipe="fp8")[2]))(x, g)
    assert_product(got[1], np.outer(rounded(g[1:2], "fp8"), rounded(x[1:2], "fp8")), 1e-3)


@pytest.mark.slow
def test_xla_logs_nothing_for_stacked_weights(capfd):
    x, w = normal((4, 64), F32), normal((4, 64, 64), F32)
    jax.jit(jax.grad(lambda x, w: jax.vmap(training.linear)(x, w).sum())).lower(x, w).compile()
    assert "simplification loop" not in capfd.readouterr().err


def test_a_second_derivative_is_refused():
    x, w, _ = operands(4, 4, 32)
    slope = jax.grad(lambda x, w: training.linear(x, w).sum())
    with pytest.raises(TypeError, match="no second derivative"):
        jax.eval_shape(jax.grad(lambda w: slope(x, w).sum()), w)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda: {"recipe": "fp6"}, ValueError, "unknown recipe"),
        (lambda: {"recipe": "fp8_delayed"}, ValueError, "pass its state"),
        (lambda: {"recipe": "fp8", "state": training.new_state()}, ValueError, "history of 0"),
        (lambda: {"recipe": "fp8_delayed", "state": np.zeros((3, 17), F32)}, TypeError, "jax.Ref"),
        (lambda: {"recipe": training.get_recipe("mxfp4", stochastic=True)}, ValueError, "pass a key"),
        (lambda: {"recipe": training.get_recipe("fp8_row", history=4)}, ValueError, "one scale for each tensor"),
        (lambda: {"recipe": training.get_recipe("fp8", weight="nvfp4")}, ValueError, "or none of them"),
        (lambda: {"recipe": training.get_recipe("fp8_delayed", activation=None)}, ValueError, "history=0"),
        (lambda: {"recipe": training.get_recipe("fp8", activation=None, gradient="fp8")}, ValueError, "only the w"),
        (lambda: {"recipe": "fp8_delayed", "state": jax.new_ref(jnp.zeros((2, 3, 17)))}, ValueError, "of a stack"),
        (lambda: {"transposed": True}, ValueError, r"\[in, out\] with K = 32"),
    ],
)
def test_bad_calls(options, error, message):
    x, w, _ = operands(4, 4, 32)
    with pytest.raises(error, match=message):
        jax.eval_shape(jax.grad(lambda x: jaxq.training.linear(x, w, **options()).sum()), x)
