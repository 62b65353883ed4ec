"""Expert layers, against a float64 loop over tokens."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.checkpoint import files
from tests.oracle import BF16, F32
from tests.support import assert_same_bits, normal

pytestmark = pytest.mark.unoptimized

LAYERS = {
    "swiglu": ("swiglu", "nvfp4", None),
    "deepseek_v41": ("deepseek_v41", "mxfp4", None),
    "gpt_oss": ("gpt_oss", "mxfp4", None),
    "fp8": ("swiglu", "fp8_128x128", "fp8_1x128"),
}


def matrices(count, name, hidden=192, width=64, seed=0):
    """Gate, up and down, large enough for clamps to matter."""
    shapes = (count, width, hidden), (count, width, hidden), (count, hidden, width)
    values = [
        normal(shape, F32, seed + index) * F32((1 + index) * 3 / hidden**0.5) for index, shape in enumerate(shapes)
    ]
    return values if name is None else [jaxq.quantize(each, name, backend="xla") for each in values]


def routing(tokens, count, k):
    random = np.random.default_rng(0)
    return random.integers(-1, count, (tokens, k)), random.random((tokens, k), F32)


def exact(x, weights, ids, route_weights, variant, biases=None, act_format=None):
    """Each slot's result."""
    values = [oracle.decode(each) if isinstance(each, jaxq.QArray) else each for each in weights]
    parts = np.zeros((*ids.shape, x.shape[1]))
    for (token, slot), e in np.ndenumerate(ids):
        if e >= 0:
            shifts = [each[e] for each in biases] if biases else (0, 0, 0)
            arguments = *(each[e] for each in values), route_weights[token, slot], variant, shifts, act_format
            parts[token, slot] = oracle.expert(x[token], *arguments)
    return parts


def assert_close(got, want, tolerance=5e-3):
    """A value that rounds the other way in one product moves the next, so rows are compared as wholes."""
    errors = np.linalg.norm(np.asarray(got, np.float64) - want, axis=-1)
    assert np.median(errors / (np.linalg.norm(want, axis=-1) + 1e-30)) <= tolerance
    assert (errors <= 10 * tolerance * np.linalg.norm(want, axis=-1)).all()


@pytest.mark.parametrize(
    "size",
    [(5, 4, 3), *(pytest.param(size, marks=pytest.mark.gpu) for size in [(1, 6, 1), (32, 128, 3), (600, 20, 6)])],
    ids=str,
)
@pytest.mark.parametrize("backend", ["xla", "triton", pytest.param("mosaic", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layer", LAYERS)
def test_every_variant(layer, backend, size):
    (variant, name, act_format), (tokens, count, k) = LAYERS[layer], size
    x, (ids, weights) = normal((tokens, 192)), routing(tokens, count, k)
    routed, extra = matrices(count, name), matrices(1, "fp8_32x32", width=128, seed=5)
    biases = [normal((count, n), seed=n + i) for i, n in enumerate((64, 64, 192))] if layer == "gpt_oss" else None
    shared = jaxq.Experts(*extra, variant=variant) if layer == "deepseek_v41" else None
    experts = jaxq.Experts(*routed, variant=variant, biases=biases, shared=shared, act_format=act_format)
    want = exact(x, routed, ids, weights, variant, biases, act_format).sum(1)
    if shared:
        want += exact(x, extra, np.zeros((tokens, 1), int), np.ones((tokens, 1)), variant)[:, 0]
    got = jaxq.moe(x, experts, ids, weights, backend=backend)
    assert_close(got, want)
    assert_same_bits(jaxq.moe(x, experts, ids, weights, backend=backend), got)


def test_many_slots_are_sorted_another_way(backend):
    x, (ids, weights), routed = normal((2, 20, 32)), routing(40, 300, 2), matrices(300, None, 32, 32)
    hidden, parts = jaxq.moe_slots(
        x, jaxq.Experts(*routed), *(each.reshape(2, 20, 2) for each in (ids, weights)), backend=backend
    )
    assert hidden.shape == (2, 20, 2, 32)
    assert_close(parts.reshape(40, 2, 32), exact(x.reshape(40, 32), routed, ids, weights, "swiglu"))


def multiples():
    """Experts that make 10, 20 and 30 of a 1."""
    ones = np.ones((3, 1, 1), F32)
    return jaxq.Experts(64 * ones, ones / 64, np.array([10, 20, 30], F32)[:, None, None])


def test_a_top_k_that_is_no_power_of_two(backend):
    ids, weights = np.array([[2, 0, 1]]), np.array([[1, 2, 4]], F32)
    assert jaxq.moe(np.ones((1, 1), F32), multiples(), ids, weights, backend=backend).item() == 130


def test_ids_that_name_no_expert(backend):
    x, weights = np.ones((4, 1), F32), np.array([[np.nan], [1], [1], [1]], F32)
    layer = jax.jit(lambda x, ids: jaxq.moe(x, multiples(), ids, weights, backend=backend)[:, 0])
    ids = np.array([[-1], [3], [-7], [2]], np.int32)
    assert layer(x, ids).tolist() == [0, 0, 0, 30]
    assert jax.grad(lambda x: layer(x, ids).sum())(x)[:, 0].tolist() == [0, 0, 0, 60]
    assert layer(x, np.full((4, 1), -1, np.int32)).tolist() == [0] * 4
    with pytest.raises(ValueError, match="ids holds 3"):
        jaxq.moe(x, multiples(), ids, weights)


@pytest.mark.parametrize("dropped", [1, np.nan, 1e30])
def test_dropped_tokens_reach_no_expert(dropped, backend):
    x, ids = np.array([[dropped], [dropped], [1]], F32), np.array([[-1], [-1], [2]], np.int32)
    y, (dx, dexperts, dweights) = layer_and_gradients(x, multiples(), ids, np.ones((3, 1), F32), backend)
    assert (y.ravel().tolist(), dx.ravel().tolist(), dweights.ravel().tolist()) == ([0, 0, 30], [0, 0, 60], [0, 0, 30])
    assert dexperts.down.ravel().tolist() == [0, 0, 1]  # Each token that an expert gets adds 1.
    assert dexperts.gate_up.reshape(3, 2).tolist() == [[0, 0], [0, 0], [30 / 64, 30 * 64]]


@functools.partial(jax.jit, static_argnums=4)
def layer_and_gradients(x, experts, ids, weights, backend):
    y, pull_back = jax.vjp(lambda x, e, weights: jaxq.moe(x, e, ids, weights, backend=backend), x, experts, weights)
    return y, pull_back(jnp.ones_like(y))


@pytest.mark.parametrize("shape", [(0, 2), (3, 0)])
def test_no_slots(shape):
    got = jaxq.moe(np.ones((shape[0], 1), F32), multiples(), np.zeros(shape, np.int32), np.ones(shape, F32))
    np.testing.assert_array_equal(got, np.zeros((shape[0], 1)))


def test_gradients():
    x, (ids, weights), routed = normal((6, 32), F32), routing(6, 3, 2), matrices(3, None, 32, 32)

    def dense(x, weights, gate, up, down):
        einsum = functools.partial(jnp.einsum, precision="highest")
        hidden = jax.nn.silu(einsum("th,tkih->tki", x, gate[ids])) * einsum("th,tkih->tki", x, up[ids])
        return (einsum("tki,tkhi,tk->th", hidden, down[ids], jnp.where(ids >= 0, weights, 0)) ** 2).sum()

    def sparse(x, weights, *routed):
        return (jaxq.moe(x, jaxq.Experts(*routed), ids, weights) ** 2).sum()

    for got, want in zip(
        *(jax.jit(jax.grad(each, range(5)))(x, weights, *routed) for each in (sparse, dense)), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())


def test_gate_and_up_keep_their_own_global_scales():
    gate, _, down = matrices(2, "nvfp4")
    experts = jaxq.Experts(gate, dataclasses.replace(gate, global_scale=2 * gate.global_scale), down)
    np.testing.assert_array_equal(jaxq.dequantize(experts.up), 2 * jaxq.dequantize(experts.gate))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda gate, up, down: jaxq.Experts(gate, up, gate), r"\[E, H, I\]"),
        (lambda gate, up, down: jaxq.Experts(gate, jaxq.quantize(up, "fp8"), down), "must be alike"),
        (lambda *all: jaxq.Experts(*all, variant="gelu"), "unknown variant"),
        (lambda *all: jaxq.Experts(*all, act_format="fp8"), "short runs of one row"),
        (lambda *all: jaxq.Experts(*all, shared=jaxq.Experts(*all)), r"\[1, 192, I\]"),
    ],
)
def test_layers_that_do_not_fit_together(change, message):
    with pytest.raises(ValueError, match=message):
        change(*matrices(2, None))


def test_the_combines_order(backend):
    """Terms that cancel, so that any other order gives other bits."""
    parts, shared = normal((6, 5, 1100), F32) * F32(100), normal((6, 1100), F32, seed=1)
    parts[:, 0] *= F32(2**20)
    parts[:, 3] = -parts[:, 0]
    ids = np.random.default_rng(0).integers(-1, 4, (6, 5))
    parts[ids < 0] = np.nan
    want = np.zeros_like(shared)
    for token, slots in enumerate(np.argsort(ids, stable=True)):
        for slot in slots[ids[token, slots] >= 0]:
            want[token] += parts[token, slot].astype(BF16).astype(F32)
    assert_same_bits(
        jaxq.moe_combine(parts, shared, ids, backend=backend), (want + shared.astype(BF16).astype(F32)).astype(BF16)
    )


@pytest.mark.parametrize("variant", ["deepseek_v41", "gpt_oss"])
def test_routers(variant):
    x, weight, bias = normal((7, 64)), normal((16, 64), seed=1) / BF16(4), normal(16, F32, seed=2)
    logits = x.astype(np.float64) @ weight.astype(np.float64).T
    scores = np.sqrt(np.log1p(np.exp(logits))) if variant == "deepseek_v41" else np.exp(logits + bias)
    best = np.argsort(-(scores + bias if variant == "deepseek_v41" else scores))[:, :3]
    chosen = np.take_along_axis(scores, best, 1)
    ids, weights = jaxq.route(x, weight, bias, top_k=3, variant=variant)
    np.testing.assert_array_equal(ids, best)
    total = 1.5 if variant == "deepseek_v41" else 1
    np.testing.assert_allclose(weights, total * chosen / chosen.sum(1, keepdims=True), rtol=2e-5)


def test_a_score_that_underflows_has_a_gradient():
    def first(x):
        return jaxq.route(x, np.array([[1], [-1]], F32), top_k=2, variant="deepseek_v41")[1][0]

    assert jax.grad(first)(np.array([200], F32)) == pytest.approx(0, abs=1e-6)


def test_markov_logits_and_their_cache(backend):
    w1, w2, base = normal((700, 256)), normal((260, 256), seed=1), normal((19, 260), F32, seed=2)
    prev = np.array([5, 699, 17, 0, *[5] * 15])
    logits = functools.partial(jaxq.markov_logits, backend=backend)
    want = base + w1[prev].astype(np.float64) @ w2.astype(np.float64).T
    np.testing.assert_allclose(missed := logits(base, prev, w1, w2), want, atol=1e-5 * np.abs(want).max())
    cache = jaxq.markov_cache(w1, w2, [17, 700, 5, 17], backend=backend)
    assert cache.rows.shape == (2, 260)
    assert_same_bits(logits(base, prev, w1, w2, cache), missed)
    assert_same_bits(logits(base[0], prev[:1].reshape(()), w1, np.zeros_like(w2), cache), missed[0])
    assert_same_bits(jax.vmap(lambda base, prev: logits(base, prev, w1, w2))(base, prev.astype(np.int32)), missed)
    assert_same_bits(jax.jit(logits)(base[:2], np.array([-1, 700], np.int32), w1, w2, cache), base[:2])


def test_deepseeks_layer_from_a_checkpoint(tmp_path):
    routed, extra, tensors = matrices(11, "mxfp4"), matrices(1, "fp8_32x32", seed=5), {}
    for name, q, shared in zip(("w1", "w3", "w2"), routed, extra, strict=True):
        for module, each, e in [("shared_experts", shared, 0), *((f"experts.{e}", q, e) for e in range(11))]:
            codes = np.asarray(each.codes[e])
            tensors[f"mtp.0.ffn.{module}.{name}.weight"] = codes.view(np.int8) if each is q else codes
            tensors[f"mtp.0.ffn.{module}.{name}.scale"] = np.asarray(each.scales[e])
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [32, 32], "expert_dtype": "fp4"}
    experts = jaxq.load_experts(jaxq.load(files.write_folder(tmp_path, tensors, settings)), "mtp.0.ffn.experts")
    assert experts.variant == experts.shared.variant == jaxq.get_variant("deepseek_v41")
    for loaded, saved in ((experts, routed), (experts.shared, extra)):
        for got, want in zip((loaded.gate, loaded.up, loaded.down), saved, strict=True):
            np.testing.assert_array_equal(oracle.decode(got), oracle.decode(want))
    tensors = {name: value for name, value in tensors.items() if ".experts.4." not in name}
    with pytest.raises(jaxq.CheckpointError, match=r"lacks 'mtp\.0\.ffn\.experts\.4\.w1"):
        jaxq.load_experts(jaxq.load(files.write_folder(tmp_path, tensors, settings)), "mtp.0.ffn.experts")


def test_a_layer_that_no_variant_describes_is_not_guessed(tmp_path):
    names = ("gate_proj", "up_proj", "down_proj")
    tensors = {
        f"{module}.{name}.weight": w[0]
        for module in ("experts.0", "shared_expert")
        for name, w in zip(names, matrices(1, None), strict=True)
    }
    jaxq.save(tensors, tmp_path, config={"scoring_func": "sigmoid"})
    with pytest.raises(jaxq.CheckpointError, match=r"scoring_func.*pass a variant"):
        jaxq.load_experts(jaxq.load(tmp_path), "experts")
    with pytest.warns(UserWarning, match="shared_expert is left out"):
        assert jaxq.load_experts(jaxq.load(tmp_path), "experts", variant="swiglu").shared is None
