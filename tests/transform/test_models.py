"""A transformer that was not edited trains in FP8, and runs packed in NVFP4."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.oracle import F32
from tests.transform.models import BUILDERS, TOKENS, WEIGHTS, by_hand, plain
from tests.transform.test_paths import assert_close

pytestmark = [pytest.mark.unoptimized, pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
each_way = pytest.mark.parametrize("build", BUILDERS)


@pytest.fixture(autouse=True)
def _as_users_run_it():
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
    ):
        yield


def loss_of(logits):
    return -jax.nn.log_softmax(logits)[..., 0].mean()


def rounded(w):
    """In NVFP4, under the power of two that training takes for the global scale."""
    scale = F32(2 ** np.ceil(np.log2(np.abs(w).max() / 2688)))
    return oracle.quantize(w.T, "nvfp4", scale=scale).exact.T


@functools.cache
def fp8_by_hand():
    def loss(weights):
        return loss_of(by_hand(weights, TOKENS, lambda x, w: jaxq.training.linear(x, w.T, recipe="fp8")))

    return jax.jit(jax.value_and_grad(loss))(WEIGHTS)


@each_way
def test_it_trains_in_fp8(build):
    (fn, params), (want, gradients) = build(WEIGHTS), fp8_by_hand()
    converted = jaxq.autocast(fn, "fp8")
    loss, got = jax.jit(jax.value_and_grad(lambda params: loss_of(converted(params, TOKENS))))(params)
    unrounded = loss_of(by_hand(WEIGHTS, TOKENS, jnp.matmul))
    assert abs(loss - want) < 0.02 * abs(unrounded - want)
    names = [each.name for each in jaxq.explain(converted, params, TOKENS).weights if each.format]
    wanted = build(gradients)[1]
    pairs = zip(jax.tree.leaves_with_path(got), jax.tree.leaves(wanted), strict=True)
    pairs = [(own, each) for (path, own), each in pairs if not any(w in str(path) for w in ("head", "table", "embed"))]
    assert len(pairs) == len(names)
    for own, each in pairs:  # A sum in another order may round a few values the other way.
        assert np.linalg.norm(own - each) < 0.02 * np.linalg.norm(each)


@each_way
def test_it_runs_packed_in_nvfp4(build):
    fn, params = build(WEIGHTS)
    packed = jaxq.quantize_params(fn, params, TOKENS, format="nvfp4")
    want = by_hand({name: np.stack(list(map(rounded, each))) for name, each in WEIGHTS.items()}, TOKENS, jnp.matmul)
    assert_close(jax.jit(jaxq.autocast(fn))(packed, TOKENS), want)
    assert not any(each.reason for each in jaxq.explain(jaxq.autocast(fn), packed, TOKENS).weights if each.format)
    saved = sum(each.nbytes for each in jax.tree.leaves(params)) - sum(each.nbytes for each in jax.tree.leaves(packed))
    plan = jaxq.plan_params(fn, params, TOKENS, format="nvfp4")
    assert saved == plan.bytes_before - plan.bytes_after > 0.85 * sum(each.nbytes for each in WEIGHTS.values())


@pytest.mark.parametrize("activation", ["nvfp4", None])
def test_a_trained_model_packs_to_what_it_trained_with(activation):
    fn, params = plain(WEIGHTS)
    packed = jaxq.quantize_params(fn, params, TOKENS, format="nvfp4", act_format=activation)
    trained = jaxq.autocast(fn, jaxq.training.get_recipe("nvfp4", activation=activation))
    assert_close(jax.jit(jaxq.autocast(fn))(packed, TOKENS), jax.jit(trained)(params, TOKENS))


def test_orbax_restores_packed_params(tmp_path):
    orbax, (fn, params) = pytest.importorskip("orbax.checkpoint"), plain(WEIGHTS)
    pack = functools.partial(jaxq.quantize_params, fn, format={"down": "fp8_row", "up": "mxfp4", "*": "nvfp4"})
    packed = pack(jax.tree.map(jnp.asarray, params), TOKENS)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "packed", packed)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "packed", jax.eval_shape(pack, params, TOKENS))
    run = jax.jit(jaxq.autocast(fn))
    np.testing.assert_array_equal(run(restored, TOKENS), run(packed, TOKENS))
