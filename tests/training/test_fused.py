"""`share`, `rms_norm` and `swiglu`, against float64 products of the oracle's rounding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq import training
from tests.oracle import BF16, F32
from tests.support import assert_product, assert_same_bits, exact_product, normal
from tests.training.test_training import FP8, operands, rounded

pytestmark = pytest.mark.unoptimized

SLOW, GPU = pytest.mark.slow, pytest.mark.gpu
# A recipe, a back end and M, N and K.
CASES = [
    ("fp8", "xla", (20, 24, 40)),
    pytest.param("fp8", None, (131, 37, 133), marks=GPU),
    *(pytest.param(recipe, None, (1000, 776, 640), marks=GPU) for recipe in ("fp8_row", "fp8_block")),
]


def pulled_back(function, g, *args):
    y, pull_back = jax.vjp(function, *args)
    return y, *pull_back(g)


def assert_close(got, want, tolerance=4e-3):
    """On the whole. A value that f32 puts across a tie gets the next code, which is an eighth away."""
    assert np.linalg.norm(np.float64(got) - want) <= tolerance * np.linalg.norm(want)


def layer_in_f64(recipe, x, w, g):
    """The result, and the gradients of x and w."""
    for_x, for_w, for_g, for_saved = FP8[recipe]
    pairs = (x, for_x, w, for_w), (g, for_g, w.T, for_w), (g.T, for_g, x.T, for_saved)
    return [exact_product(rounded(F32(a), of_a), rounded(F32(b), of_b)) for a, of_a, b, of_b in pairs]


@pytest.mark.parametrize(
    ("recipe", "backend", "shape"), [*CASES, pytest.param("fp8_block", "triton", (132, 40, 134), marks=SLOW)], ids=str
)
def test_rms_norm(recipe, backend, shape):
    (x, w, g), scale, options = operands(*shape), 1 + normal(shape[2], F32) / 2, {"recipe": recipe, "backend": backend}

    def layer(x, scale, w):
        return training.linear(training.rms_norm(x, scale, eps=0.01, **options), w, **options)

    got = jax.jit(functools.partial(pulled_back, layer))(g, x, scale, w)
    assert [each.dtype for each in got] == [BF16, BF16, F32, F32]
    factors = (np.square(np.float64(x)).mean(1, keepdims=True) + 0.01) ** -0.5
    unit = np.float64(x) * factors
    y, d_normed, dw = layer_in_f64(recipe, unit * scale, w, g)
    dx = factors * (d_normed * scale - unit * (d_normed * scale * unit).mean(1, keepdims=True))
    for each, want in zip(got, (y, dx, (d_normed * unit).sum(0), dw), strict=True):
        assert_close(each, want)


@pytest.mark.parametrize(
    ("recipe", "backend", "shape"), [*CASES, pytest.param("fp8_row", "xla", (20, 24, 40), marks=SLOW)], ids=str
)
def test_swiglu(recipe, backend, shape):
    (x, gate, _), (g, up, _) = operands(*shape), (each[::-1] for each in operands(*shape))
    x, g, gate, down = F32(x), F32(g), gate / shape[2] ** 0.5, normal(shape[:0:-1], F32, 5)
    options = {"recipe": recipe, "backend": backend}

    def mlp(x, gate, up, down):
        return training.linear(training.swiglu(x, gate, up, **options), down, **options)

    got = jax.jit(functools.partial(pulled_back, mlp))(g, x, gate, up, down)
    a, b = (layer_in_f64(recipe, x, w, np.ones(shape[:2]))[0] for w in (gate, up))
    sigmoid = 1 / (1 + np.exp(-a))
    y, d_hidden, d_down = layer_in_f64(recipe, a * sigmoid * b, down, g)
    _, by_gate, d_gate = layer_in_f64(recipe, x, gate, d_hidden * b * sigmoid * (1 + a * (1 - sigmoid)))
    _, by_up, d_up = layer_in_f64(recipe, x, up, d_hidden * a * sigmoid)
    for each, want in zip(got, (y, by_gate + by_up, d_gate, d_up, d_down), strict=True):
        assert_close(each, want, 4e-3 if backend else 1e-2)  # The tensor cores' coarser sums move more codes.


@pytest.mark.parametrize(
    "recipe", ["fp8", pytest.param(training.get_recipe("fp8_block", weight="fp8"), marks=GPU)], ids=["fp8", "mixed"]
)
def test_sharing_changes_no_bit(recipe):
    (x, w, g), bias = operands(12, 8, 32), normal(8, F32)

    def layers(share, x, w, bias):
        x = share(x.reshape(2, 6, -1))
        y = training.linear(x, w, bias, recipe=recipe) + training.linear(x, w[::-1].T, recipe=recipe, transposed=True)
        return y.reshape(g.shape)

    got, want = (
        jax.jit(functools.partial(pulled_back, functools.partial(layers, share)))(g, x, w, bias)
        for share in (functools.partial(training.share, recipe=recipe), lambda x: x)
    )
    jax.tree.map(assert_same_bits, got, want)


@pytest.mark.parametrize("recipe", ["fp8", pytest.param("mxfp8", marks=SLOW)])
def test_the_values_are_there_to_read(recipe):
    x, gate, up = normal((4, 32), F32), 30 * normal((8, 32), F32, 1), normal((8, 32), F32, 2)

    @jax.jit
    def values(x):
        normed = training.rms_norm(x, recipe=recipe)
        projected = [training.linear(normed, w, recipe=recipe) for w in (gate, up)]
        return normed.values, *projected, training.swiglu(normed, gate, up, recipe=recipe).values

    normed, a, b, hidden = map(np.float64, values(x))
    np.testing.assert_allclose(normed, x / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-6), rtol=1e-5)
    assert_product(F32(hidden), a * (1 + np.tanh(a / 2)) / 2 * b, 1e-5)


def test_a_scan_keeps_a_shared_input_once():
    x, weights = jax.ShapeDtypeStruct((512, 64), BF16), jax.ShapeDtypeStruct((2, 3, 64, 64), BF16)

    def layer(x, weights):
        shared = training.share(x)
        return sum(training.linear(shared, w) for w in weights), None

    kept = jax.eval_shape(lambda *args: jax.vjp(lambda *args: jax.lax.scan(layer, *args)[0], *args)[1], x, weights)
    assert [each.dtype.itemsize for each in jax.tree.leaves(kept) if each.size == 2 * x.size] == [1]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [(0,), ()], ids=["no rows", "a vector"])
def test_odd_inputs_have_finite_gradients(rows):
    def loss(w):
        return training.linear(training.swiglu(training.rms_norm(jnp.ones((*rows, 8))), -99 * w, w), w).sum()

    gradient = jax.jit(jax.grad(loss))(np.ones((8, 8), F32))
    np.testing.assert_allclose(gradient, 0, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: training.share(x, recipe="fp8_delayed"), "needs a history"),
        (
            lambda x: training.linear(training.share(x), x, recipe="fp8_row"),
            "activation is fp8, but this one's is fp8_",
        ),
        (lambda x: training.forward(training.share(x), x, scales=jnp.ones(3)), "leave scales out"),
        (lambda x: training.rms_norm(x, x[0, :4]), "one value for each column"),
        (lambda x: training.rms_norm(x, eps=0), "eps is 0"),
        (lambda x: training.swiglu(x, x, x[:2]), "that of gate"),
        (lambda x: training.swiglu(x, x.T, x.T), "with K = 8"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call, normal((4, 8), F32))
