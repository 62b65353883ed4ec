"""Ops on eight devices give the oracle's results, with only the collectives that they need."""

import functools

import jax
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.ops.experts.test_moe import assert_close, exact, matrices, routing
from tests.oracle import BF16, E4M3, F32
from tests.support import (
    ROOT,
    assert_product,
    assert_same_bits,
    assert_same_parts,
    exact_product,
    normal,
    rmsquant_inputs,
    run_sharded,
)

pytestmark = pytest.mark.unoptimized


def uneven(shape, dtype=F32, seed=0):
    """Each shard has another amax."""
    return (normal(shape, F32, seed) * np.outer(*(np.linspace(0.3, 3, side, dtype=F32) for side in shape))).astype(
        dtype
    )


@pytest.mark.parametrize(
    ("name", "amax"), [("fp8", "s32[1,1]"), ("fp8_row", "s32[128,1]"), ("fp8_128x128", None), ("nvfp4", "s32[1,1]")]
)
def test_quantizers(name, amax, backend, put):
    def all_three(x):
        q = jaxq.quantize(x, name, backend=backend)
        return q, jaxq.dequantize(q, backend=backend), jaxq.fake_quantize(x, name, backend=backend)

    x = uneven((256, 512))
    (q, *values), sent = run_sharded(all_three, put(x, "data", "model"))
    assert_same_parts(q, want := oracle.quantize(x, name))
    for each in values:
        assert_same_bits(each, want.values(F32))
        assert each.sharding.spec == q.codes.sharding.spec == jax.P("data", "model")
    assert set(sent) == ({f"all-reduce {amax}"} if amax else set())


OTHERS = {
    "stochastic": lambda x: jaxq.quantize(x, "mxfp4", key=jax.random.key(0)),
    "tiles": lambda x: jaxq.fake_quantize(x, "nvfp4", tile=(2, 64)),
    "swiglu_qdq": lambda x: jaxq.swiglu_qdq(x, -x, x[:, 0]),
    "rmsquant": lambda x: jaxq.rmsquant(x, *rmsquant_inputs((1, 256))[1:]),
    "route": lambda x: jaxq.route(x, normal((4, 256)), top_k=2, variant="deepseek_v41")[0],
    "moe_combine": lambda x: jaxq.moe_combine(x.reshape(8, 2, 128), None, np.ones((8, 2), np.int32)),
    "markov_logits": lambda x: jaxq.markov_logits(x.astype(F32), np.arange(8), normal((8, 16)), normal((256, 16))),
}


@pytest.mark.parametrize("op", OTHERS)
def test_rows_need_nothing_from_each_other(op, put):
    x = uneven((8, 256), BF16)
    got, sent = run_sharded(OTHERS[op], put(x, "data"))
    jax.tree.map(assert_same_bits, got, OTHERS[op](x))
    assert not sent


def test_nan_on_one_device_reaches_the_amax(put):
    assert np.isnan(jaxq.amax(put(np.array([1, 2, np.nan, 4], F32), "model")))


@pytest.mark.parametrize(("name", "act_format"), [("nvfp4", None), ("fp8_128x128", "fp8_1x128")])
def test_column_and_then_row_parallel(name, act_format, backend, put):
    x, biases = normal((6, 128), F32), [normal(n, F32) for n in (512, 128)]
    up, down = (jaxq.quantize(uneven(shape, seed=1), name) for shape in ((512, 128), (128, 512)))

    def layers(x, up, down):
        hidden = jaxq.linear(x, up, biases[0], act_format=act_format, backend=backend)
        return hidden, jaxq.linear(hidden, down, biases[1], act_format=act_format, out_dtype=BF16, backend=backend)

    (hidden, y), sent = run_sharded(layers, put(x, "data"), put(up, "model"), put(down, None, "model"))
    for got, rows, w, bias in zip((hidden, y), (x, np.asarray(hidden)), (up, down), biases, strict=True):
        assert_product(
            got, exact_product(oracle.quantize(rows, act_format).exact if act_format else rows, w, bias), 1e-5
        )
    assert (hidden.sharding.spec, y.sharding.spec) == (jax.P("data", "model"), jax.P("data", None))
    assert sent == ["all-reduce f32[3,128]"]


@pytest.mark.parametrize("spec", [("model", None), (None, "model")], ids=["column", "row"])
def test_gradients_of_a_product(spec, put):
    x, w, bias, g = normal((6, 128), F32), jaxq.quantize(uneven((16, 128)), "mxfp4"), normal(16, F32), uneven((6, 16))
    gradients = jax.grad(lambda x, bias, w: (jaxq.linear(x, w, bias) * g).sum(), (0, 1))
    (dx, dbias), sent = run_sharded(gradients, put(x, "data"), put(bias), put(w, *spec))
    assert_product(dx, exact_product(g, oracle.decode(w).T), 1e-5)
    assert_product(dbias, g.sum(0, np.float64), 1e-5)
    assert all(" f32[" in each and "16,128" not in each for each in sent), "the weight has moved"


def test_a_rotated_layer_is_column_parallel(put):
    x, gain, w = uneven((6, 256), BF16), normal(256), jaxq.quantize_rotated(normal((16, 256)))
    layer = functools.partial(jaxq.rotated_linear, norm_weight=gain)
    placed = jaxq.RotatedArray(put(w.codes, "model"), put(w.norms, "model"), *map(put, w.rotation))
    got, sent = run_sharded(layer, put(x, "data"), placed)
    assert_same_bits(got, layer(x, w))
    assert (got.sharding.spec, sent) == (jax.P("data", "model"), [])


def test_batched_and_grouped_products(put):
    x, w, bias = normal((6, 4, 128), F32), jaxq.quantize(normal((4, 8, 128), seed=1), "nvfp4"), normal((4, 8), F32)
    got, sent = run_sharded(jaxq.batched_linear, put(x, "data"), put(w, "model"))
    assert_product(got, want := np.einsum("tgk,gnk->tgn", x, oracle.decode(w)), 1e-5)
    assert not sent
    got, sent = run_sharded(jaxq.grouped_linear, x[:, 2], put(w, None, "data", "model"), np.array([0, 0, 5, 0]), bias)
    assert_product(got, (want[:, 2] + bias[2]) * (np.arange(6) < 5)[:, None], 1e-5)
    assert sent == ["all-reduce f32[6,4]"]


@pytest.mark.parametrize(
    ("variant", "tokens", "e", "i", "backend"),
    [
        ("deepseek_v41", "data", None, "model", "xla"),
        ("gpt_oss", "data", "model", None, "xla"),
        ("gpt_oss", None, "data", "model", "triton"),
    ],
    ids=["tensor", "expert", "both"],
)
def test_expert_layers(variant, tokens, e, i, backend, put):
    x, (ids, weights), routed = normal((6, 192)), routing(6, 8, 3), matrices(8, "mxfp4", width=128)
    biases = [normal((8, n), seed=n + seed) for seed, n in enumerate((128, 128, 192))] if variant == "gpt_oss" else None
    want, shared = exact(x, routed, ids, weights, variant, biases).sum(1), None

    def layer(gate, up, down, **options):
        return jaxq.Experts(put(gate, e, i), put(up, e, i), put(down, e, None, i), variant=variant, **options)

    if variant == "deepseek_v41":
        shared = layer(*(extra := matrices(1, "fp8_32x32", width=128, seed=5)))
        want += exact(x, extra, np.zeros((6, 1), int), np.ones((6, 1)), variant)[:, 0]
    experts = layer(*routed, biases=biases, shared=shared)
    got, sent = run_sharded(functools.partial(jaxq.moe, backend=backend), put(x, tokens), experts, ids, weights)
    assert_close(got, want, 2e-3)
    rows = 3 if tokens else 6
    assert sent == [f"all-reduce f32[{rows},192]"] * bool(shared) + [f"all-reduce f32[{rows},3,192]"]


def test_an_expert_layers_slots_and_gradients(put):
    x, (ids, weights), routed = normal((6, 32), F32), routing(6, 4, 2), matrices(4, None, 32, 32)
    ids[0] = 4, -3

    @jax.jit
    def results(experts, ids):
        gradients = jax.grad(lambda *args: (jaxq.moe(args[0], experts, ids, args[1]) ** 2).sum(), (0, 1))
        return gradients(x, weights), jaxq.moe_slots(x, experts, ids, weights)

    split = put(routed[0], "data", "model"), put(routed[1], "data", "model"), put(routed[2], "data", None, "model")
    for got, want in zip(
        *(jax.tree.leaves(results(jaxq.Experts(*each), ids)) for each in (split, routed)), strict=True
    ):
        assert_product(got, np.asarray(want), 1e-5)


def test_a_split_that_cuts_a_block_or_a_byte(put):
    blocks = jaxq.QArray.from_parts(np.ones((384, 128), E4M3), np.array([[1], [2], [4]], F32), "fp8_128x128")
    with pytest.raises(ValueError, match=r"blocks of 128; the valid shard counts are 1, 3$"):
        put(blocks, "data")
    with pytest.raises(ValueError, match=r"blocks of 16; the valid shard counts are 1, 2$"):
        put(jaxq.quantize(normal((4, 32)), "nvfp4"), None, "model")
    with pytest.raises(ValueError, match=r"x's axis 1, of length 64, would cut its blocks of 32"):
        jaxq.quantize(put(normal((4, 64)), None, "model"), "mxfp4")


def test_a_cut_that_jax_allowed_is_refused_by_the_op(mesh):
    w = jax.device_put(jaxq.quantize(normal((200, 128)), "fp8_128x128"), jax.NamedSharding(mesh, jax.P("data")))
    with pytest.raises(ValueError, match="cut its blocks of 128"):
        jaxq.linear(normal((2, 128)), w)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda put, x: jaxq.linear(put(x, "data"), put(x, "data")), "only one of them"),
        (lambda put, x: jaxq.linear(put(x, None, "data"), put(x, None, "model")), "they must agree"),
        (
            lambda put, x: jaxq.route(x, put(x, "data"), top_k=1),
            "weight's axis 0 is split over 'data', but must be whole",
        ),
    ],
)
def test_a_call_that_needs_a_gather_is_refused(call, message, put):
    with pytest.raises(ValueError, match=f"{message}.*reshard"):
        call(put, normal((8, 32)))


def test_shard_map_by_hand(mesh, backend):
    x, w = normal((2, 128), F32), jaxq.quantize(uneven((8, 128)), "fp8_row")
    shardings = jaxq.shardings_of(w, jax.NamedSharding(mesh, columns := jax.P(None, "model")))

    @jax.shard_map(mesh=mesh, in_specs=(columns, jax.tree.map(lambda each: each.spec, shardings)), out_specs=jax.P())
    def product(x, w):
        return jax.lax.psum(jaxq.linear(x, w, backend=backend), "model")

    got = jax.jit(product)(*jax.device_put((x, w), (shardings.codes, shardings)))
    assert_product(got, exact_product(x, w), 1e-5)


@pytest.mark.parametrize("shape", [(2,), (2, 4)], ids=str)
def test_vmap_over_a_split_batch(shape):
    mesh = jax.make_mesh(shape, ("data", "model")[: len(shape)], devices=jax.devices("cpu")[: np.prod(shape)])
    x, w = normal((2, 3, 128), F32), jaxq.quantize(uneven((8, 128)), "nvfp4")
    split = [
        jaxq.shard(each, jax.NamedSharding(mesh, jax.P(*spec)))
        for each, spec in ((x, ["data"]), (w, [None, *mesh.axis_names[1:]]))
    ]
    got, sent = run_sharded(jax.vmap(functools.partial(jaxq.linear, act_format="fp8"), (0, None)), *split)
    assert_product(got, exact_product([oracle.quantize(each, "fp8").exact for each in x], w), 1e-5)
    assert not [each for each in sent if "[8," in each], "the weight has moved"


def test_the_manuals_example(tmp_path, monkeypatch):
    code = (ROOT / "docs/guides/devices.md").read_text().split("```python\n")[1].split("```")[0]
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    hidden = np.maximum(exact_product(names["x"], names["up"]), 0)
    assert_product(names["y"], exact_product(hidden, names["down"]), 1e-2)


@pytest.mark.gpu
def test_the_gpus_kernels_on_a_mesh():
    mesh = jax.make_mesh((1, 1), ("data", "model"), devices=jax.devices()[:1])

    def put(value, *spec):
        return jaxq.shard(value, jax.NamedSharding(mesh, jax.P(*spec)))

    x, (ids, weights), routed = normal((6, 192)), routing(6, 8, 3), matrices(8, "mxfp4", width=128)
    experts = jaxq.Experts(*(put(each, "data", "model") for each in routed[:2]), put(routed[2], "data", None, "model"))
    assert_close(jaxq.moe(x, experts, ids, weights, backend="mosaic"), exact(x, routed, ids, weights, "swiglu").sum(1))
    w = jaxq.quantize(normal((64, 192), seed=1), "fp8_row")
    got = jaxq.linear(put(x, "data", "model"), put(w, None, "model"), act_format="fp8_row", backend="mosaic")
    assert_product(got, exact_product(oracle.quantize(x, "fp8_row").exact, w), 1e-3)
