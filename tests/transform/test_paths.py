"""Each way from a parameter to a product, against the unconverted function on weights that the oracle has rounded."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxq
from tests import oracle
from tests.oracle import BF16, F32
from tests.support import normal

pytestmark = pytest.mark.unoptimized

FORMAT = "fp8_row"  # Its values show which axes were summed over, and it compiles quickly.
WEIGHT_ONLY = jaxq.training.get_recipe(FORMAT, activation=None)
X = normal((4, 8), F32, seed=1)
MESH = functools.partial(jax.make_mesh, (2,), ("d",), (jax.sharding.AxisType.Auto,))


@pytest.fixture(autouse=True)
def _exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@jax.custom_vjp
def doubled_gradient(x, w):
    return x @ w


doubled_gradient.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (2 * g @ saved[1].T, 2 * saved[0].T @ g))


@jax.custom_jvp
def halved_tangent(w):
    return w


halved_tangent.defjvp(lambda primals, tangents: (primals[0], tangents[0] / 2))


def sharded(body, w_spec, x_spec, out_spec):
    return lambda w, x: jax.shard_map(
        body, mesh=MESH(devices=jax.devices("cpu")[:2]), in_specs=(w_spec, x_spec), out_specs=out_spec
    )(w, x)


def layer(x, w):
    return jnp.tanh(x @ w), x.sum()


def twice(w, x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ c[2], c[2]), (0, x, w))[1]


# The function, its weight's shape, and the axes that its products sum over.
PATHS = {
    "in_out": (lambda w, x: x @ w, (8, 6), [0]),
    "out_in": (lambda w, x: x @ w.T, (6, 8), [1]),
    "on_the_left": (lambda w, x: w @ x.T, (6, 8), [1]),
    "inner_vmap": (lambda w, x: jax.vmap(lambda row: w @ row)(x), (6, 8), [1]),
    "heads_out": (lambda w, x: jnp.einsum("tk,hkd->thd", x, w), (3, 8, 2), [1]),
    "heads_in": (lambda w, x: jnp.einsum("tdh,hnd->nt", x.reshape(4, 4, 2), w), (2, 6, 4), [0, 2]),
    "reshaped": (lambda w, x: x @ w.transpose(2, 0, 1).reshape(8, 6), (2, 6, 4), [0, 2]),
    "split_axis": (lambda w, x: jnp.einsum("tk,khd->hdt", x, w.reshape(8, 3, 2)), (8, 6), [0]),
    "batched": (lambda w, x: jnp.einsum("tek,ken->nte", x.reshape(4, 2, 4), w), (4, 2, 6), [0]),
    "cast": (lambda w, x: x @ jnp.copy(checkpoint_name(w, "w").astype(BF16).astype(F32))[None][0], (8, 6), [0]),
    "fused": (lambda w, x: functools.reduce(jnp.multiply, [x @ each for each in jnp.split(w, 3, 1)]), (8, 6), [0]),
    "sliced": (lambda w, x: (x @ w[1, :, :3]) * (x @ w[0][:, 3:]), (2, 8, 6), [1]),
    "unstacked": (lambda w, x: functools.reduce(jnp.matmul, jnp.unstack(w), x), (2, 8, 8), [1]),
    "jit": (lambda w, x: jax.jit(jnp.matmul)(x, jax.jit(jnp.transpose)(w)), (6, 8), [1]),
    "remat": (lambda w, x: jax.checkpoint(layer)(x, w)[0], (8, 6), [0]),
    "scan": (lambda w, x: lax.scan(layer, x, w, reverse=True)[0], (3, 8, 8), [1]),
    "scan_of_one": (lambda w, x: lax.scan(layer, x, w)[0], (1, 8, 8), [1]),
    "scan_in_scan": (lambda w, x: lax.scan(lambda x, w: lax.scan(layer, x, w), x, w)[0], (2, 3, 8, 8), [2]),
    "scan_of_axis_1": (lambda w, x: lax.scan(layer, x, w.swapaxes(0, 1))[0], (8, 3, 8), [0]),
    "recurrent": (lambda w, x: lax.scan(lambda h, row: layer(h + row, w), x[0], x)[0], (8, 8), [0]),
    "fori": (lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(x, w[i - 1])[0], x), (3, 8, 8), [1]),
    "cond": (lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w[0], lambda: x @ w[1]), (2, 8, 6), [1]),
    "while": (twice, (8, 8), [0]),
    "custom_vjp": (lambda w, x: doubled_gradient(x, w), (8, 6), [0]),
    "custom_jvp": (lambda w, x: x @ halved_tangent(w), (8, 6), [0]),
    "stop_gradient": (lambda w, x: x @ lax.stop_gradient(w), (8, 6), [0]),
    "data_parallel": (sharded(lambda w, x: x @ w, jax.P(), jax.P("d"), jax.P("d")), (8, 6), [0]),
    "column_parallel": (sharded(lambda w, x: x @ w, jax.P(None, "d"), jax.P(), jax.P(None, "d")), (8, 6), [0]),
    "gathered": (
        sharded(lambda w, x: x @ lax.all_gather(w, "d", tiled=True), jax.P("d"), jax.P("d"), jax.P("d")),
        (8, 6),
        [0],
    ),
}  # fmt: skip
QUICK = ("heads_in", "scan", "custom_vjp")


def rounded(w, summed):
    moved = np.moveaxis(w, summed, range(-len(summed), 0))
    rows = oracle.quantize(moved.reshape(*moved.shape[: -len(summed)], -1), FORMAT).exact
    return np.moveaxis(rows.reshape(moved.shape), range(-len(summed), 0), summed)


def assert_close(got, want, tolerance=1e-5):
    for own, wanted in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (own.shape, own.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(own, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


@pytest.fixture(params=[name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in PATHS])
def path(request):
    fn, shape, summed = PATHS[request.param]
    w = normal(shape, F32) / 3
    with jax.default_device(
        jax.devices("cpu")[0] if "parallel" in request.param or request.param == "gathered" else None
    ):
        yield request.param, fn, w, rounded(w, summed), 1e-2 if request.param == "cast" else 1e-5


def test_a_packed_weight_is_never_decoded(path):
    _, fn, w, want, tolerance = path
    packed = jaxq.quantize_params(fn, w, X, format=FORMAT)
    np.testing.assert_array_equal(packed.dequantize(), want)
    assert [(each.format, each.reason) for each in jaxq.explain(jaxq.autocast(fn), packed, X).weights] == [
        (FORMAT, None)
    ]
    assert_close(jax.jit(jaxq.autocast(fn))(packed, X), jax.jit(fn)(want, X), tolerance)


def test_the_gradient_is_that_at_the_rounded_weight(path):
    name, fn, w, want, tolerance = path

    def differentiated(fn):
        return fn if name == "while" else jax.value_and_grad(lambda w, x: (fn(w, x) ** 2).sum(), (0, 1))

    got, at_rounded = (
        jax.jit(differentiated(jaxq.autocast(fn, WEIGHT_ONLY)))(w, X),
        jax.jit(differentiated(fn))(want, X),
    )
    if name == "custom_vjp":  # The user's own rule reads the wide weight.
        got, at_rounded = ((value, gradients[0]) for value, gradients in (got, at_rounded))
    assert_close(got, at_rounded, tolerance)
