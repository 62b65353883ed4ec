"""What `autocast` and `quantize_params` leave alone, say and refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests.oracle import BF16, F32
from tests.support import assert_same_bits, normal
from tests.transform.test_paths import FORMAT, X, _exact_products, assert_close, rounded  # noqa: F401

pytestmark = pytest.mark.unoptimized

NAMES = "table", "proj", "scaled", "a", "b", "idle", "own", "router", "uneven"
PARAMS = {name: jnp.asarray(normal((8, 8), F32, seed)) for seed, name in enumerate(NAMES)} | {"depth": 2}


def mixed(params, x, *, label="y"):
    x = (x + params["table"][jnp.arange(len(x))]) @ params["proj"] @ (2 * params["scaled"])
    x = x @ x.T @ x + x @ (params["a"] @ params["b"]) + jaxq.linear(x, params["own"]) + x @ params["router"]
    return {label: x @ params["table"].T * params["depth"], "rest": x @ params["uneven"][:, :5], "label": label}


def outcomes(fn, *args):
    return {each.name: each.reason or each.format for each in jaxq.explain(fn, *args).weights}


def test_explain_tells_why_each_weight_stays():
    assert outcomes(jaxq.autocast(mixed, "fp8"), PARAMS, X) == {
        "proj": "fp8",
        "table": "an embedding",
        "router": "a router",
        "scaled": "it only reaches mul",
        **dict.fromkeys("ab", "it only reaches a product of two weights"),
        "own": "it only reaches one of jaxq's own ops",
        "uneven": "it only reaches slice",
        "idle": "it is not used",
    }
    assert "proj: fp8\n" in str(jaxq.explain(jaxq.autocast(mixed, "fp8"), PARAMS, X))
    own = outcomes(jaxq.autocast(mixed, "fp8", skip=["proj"]), PARAMS, X)
    assert (own["proj"], own["table"], own["router"]) == ("matches proj", "fp8", "fp8")


@pytest.mark.slow
def test_a_packed_leaf_is_decoded_for_what_is_no_product():
    packed = jaxq.quantize_params(mixed, PARAMS, X, format=FORMAT, skip=["router"])
    assert outcomes(jaxq.autocast(mixed), packed, X)["table"] == "decoded for gather"
    decoded = PARAMS | {"table": rounded(PARAMS["table"], [1]), "proj": rounded(PARAMS["proj"], [0])}
    got, want = jaxq.autocast(mixed)(packed, X, label="z"), mixed(decoded, X, label="z")
    assert got.pop("label") == want.pop("label")
    assert_close(got, want)


def test_a_product_along_other_axes_is_decoded_with_a_warning():
    def there_and_back(w, x):
        return x @ w @ w.T

    packed = jaxq.quantize_params(there_and_back, PARAMS["a"], X, format=FORMAT)
    with pytest.warns(UserWarning, match="does not sum along its packed rows"):
        assert_close(jax.jit(jaxq.autocast(there_and_back))(packed, X), there_and_back(rounded(PARAMS["a"], [0]), X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxq.autocast(mixed, "fp8_delayed"), "needs a history.*use 'fp8'"),
        (lambda: jaxq.autocast(mixed, jaxq.training.get_recipe("nvfp4", stochastic=True)), "needs a key"),
        (lambda: jaxq.autocast(mixed, skip=["a"]), "pass a recipe"),
        (lambda: jaxq.quantize_params(lambda w, x: w + 1, PARAMS["a"], X, format="fp8"), "(?s)no weight.*reaches add"),
        (lambda: jaxq.quantize_params(lambda w: X[:, :3] @ w, X[:3], format="nvfp4"), "need an even length"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("options", "message"), [({}, "converts no product"), ({"recipe": "fp8", "skip": ["polar"]}, "polar")]
)
def test_warnings(options, message):
    with pytest.warns(UserWarning, match=message):
        jax.eval_shape(lambda: jaxq.autocast(lambda w: X @ w, **options)(PARAMS["a"]))


@pytest.mark.slow
def test_it_composes_with_vmap_and_keeps_the_products_type():
    def fn(w, x):
        return jnp.matmul(x.astype(BF16), w.astype(BF16), preferred_element_type=F32)

    def by_hand(w, x):
        return jaxq.training.linear(x.astype(BF16).astype(F32), w.T, recipe="fp8")

    stack = normal((3, 8, 6), F32)
    got, want = (
        jax.jit(jax.vmap(jax.value_and_grad(lambda w, each=each: jnp.sin(each(w, X)).sum())))(stack)
        for each in (jaxq.autocast(fn, "fp8"), by_hand)
    )
    assert_close(got, want)


@pytest.mark.slow
def test_adapters_train_beside_frozen_packed_weights():
    optax = pytest.importorskip("optax")

    def fn(params, x):
        return jnp.sin(x @ params["proj"] + x @ params["a"]).sum()

    params = jaxq.quantize_params(fn, {name: PARAMS[name] for name in ("proj", "a")}, X, format={"proj": "nvfp4"})
    (wide, packed), optimizer = jaxq.split_packed(params), optax.adamw(0.1, weight_decay=1)
    gradients = jax.grad(lambda wide: jaxq.autocast(fn)(jaxq.merge_packed(wide, packed), X))(wide)
    assert_close(gradients["a"], jax.grad(fn)(params | {"proj": params["proj"].dequantize()}, X)["a"])
    with jax.numpy_dtype_promotion("standard"):
        updates, _ = optimizer.update(gradients, optimizer.init(wide), wide)
    after = jaxq.merge_packed(optax.apply_updates(wide, updates), packed)
    jax.tree.map(assert_same_bits, after["proj"], params["proj"])
    assert np.abs(after["a"] - params["a"]).min() > 0


def test_products_share_the_cast_of_their_input():
    """Only if they see it alike, and never out of a `checkpoint`."""

    def model(w, x):
        first = jax.checkpoint(lambda: x @ w["q"])()
        return first + x @ w["k"] + jnp.einsum("tk,nk->tn", x, w["v"]) + jnp.einsum("kt,kn->tn", x, w["o"])

    params = dict.fromkeys("qkvo", jax.ShapeDtypeStruct((8, 8), F32))
    program = jax.make_jaxpr(jaxq.autocast(model, "fp8"))(params, params["q"])
    assert [eqn.primitive.name for eqn in program.eqns].count("custom_jvp_call") == 2


def test_numpy_arguments_are_taken_as_jit_takes_them():
    def sorted_rows(params, batch):
        return batch["x"][jnp.argsort(batch["x"][:, 0])] @ params["proj"]

    params, batch = {"proj": PARAMS["proj"]}, {"x": normal((4, 8), F32), "name": np.array(["first"])}
    packed = jaxq.quantize_params(sorted_rows, params, batch, format="fp8_row")
    want = sorted_rows(params, batch)
    assert np.linalg.norm(jaxq.autocast(sorted_rows)(packed, batch=batch) - want) < 0.05 * np.linalg.norm(want)
