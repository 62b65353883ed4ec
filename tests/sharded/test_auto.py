"""On Auto axes, kernels run on shards and give one device's results, without a warning."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxq
from jaxq import training
from tests import oracle
from tests.ops.experts.test_moe import assert_close, exact, matrices, routing
from tests.oracle import BF16, F32
from tests.sharded.test_ops import OTHERS, uneven
from tests.sharded.test_training import assert_alike
from tests.support import assert_product, assert_same_bits, assert_same_parts, exact_product, normal, run_sharded
from tests.training.test_training import both_passes, operands

pytestmark = pytest.mark.unoptimized


@pytest.fixture
def mesh():
    return jax.make_mesh((2, 4), ("data", "model"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))


@pytest.mark.parametrize(("name", "backend", "amax"), [("fp8_row", None, "s32[4,1]"), ("nvfp4", "triton", "s32[1,1]")])
def test_quantizers(name, backend, amax, put):
    def both(x):
        q = jaxq.quantize(x, name, backend=backend)
        return q, jaxq.dequantize(q, backend=backend)

    x = uneven((8, 128))
    (q, values), sent = run_sharded(both, put(x, "data", "model"))
    assert_same_parts(q, want := oracle.quantize(x, name))
    assert_same_bits(values, want.values(F32))
    assert sent == [f"all-reduce {amax}"]


@pytest.mark.parametrize("op", OTHERS)
def test_rows_need_nothing_from_each_other(op, put):
    x = uneven((8, 256), BF16)
    got, sent = run_sharded(OTHERS[op], put(x, "data"))
    jax.tree.map(assert_same_bits, got, OTHERS[op](x))
    assert not sent or op == "route"


@pytest.mark.parametrize(
    ("spec", "backend"), [(["model"], "triton"), ([None, "model"], None), ([None, "model"], "xla")], ids=str
)
def test_a_product_and_its_gradient(spec, backend, put):
    x, w, bias, g = normal((6, 128), F32), jaxq.quantize(uneven((16, 128)), "nvfp4"), normal(16, F32), uneven((6, 16))

    def step(x, w):
        y, pull_back = jax.vjp(lambda x: jaxq.linear(x, w, bias, backend=backend), x)
        return y, *pull_back(jax.numpy.asarray(g))

    (y, dx), sent = run_sharded(step, put(x, "data"), put(w, *spec))
    assert_product(y, exact_product(x, w, bias), 1e-5)
    assert_product(dx, exact_product(g, oracle.decode(w).T), 1e-5)
    assert len(sent) == 1, sent


def test_a_mesh_that_no_argument_is_on(mesh):
    x = uneven((8, 32))
    with jax.set_mesh(mesh):
        assert jax.jit(jaxq.amax)(x) == np.abs(x).max()


def test_a_jit_over_meshes_of_two_shapes(put):
    x, row = uneven((8, 32)), jax.sharding.Mesh(jax.devices("cpu"), ("row",))
    both = jax.jit(lambda *arrays: [jaxq.fake_quantize(each, "fp8") for each in arrays])
    for got in both(put(x, "data", "model"), jax.device_put(x, jax.NamedSharding(row, jax.P("row")))):
        assert_same_bits(got, oracle.quantize(x, "fp8").values(F32))


def test_an_export(put):
    x = put(uneven((8, 32)), "data")
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.typeof(x).sharding)
    exported = jax.export.export(jax.jit(lambda x: jaxq.fake_quantize(x, "fp8")), platforms=["cpu"])(shape)
    assert_same_bits(exported.call(x), oracle.quantize(np.asarray(x), "fp8").values(F32))


def test_stochastic_training_takes_its_key(put):
    (x, w, g), recipe = operands(128, 32, 32), training.get_recipe("mxfp8", stochastic=True)
    gradient = jax.jit(lambda key, *arrays: both_passes(*arrays, recipe=recipe, key=key)[2])
    dw = gradient(jax.random.key(0), put(x, "data"), put(w, "data"), put(g, "data"))
    assert_product(dw, exact_product(g.T, oracle.quantize(x, "mxfp8").exact.T), 2**-3)  # One step of E4M3.


def test_experts_stay_where_they_are(put):
    x, (ids, weights), routed = normal((6, 192)), routing(6, 8, 3), matrices(8, "mxfp4", width=128)
    experts = jaxq.Experts(*(put(each, "model") for each in routed))
    got, sent = run_sharded(jaxq.moe, put(x, "data"), experts, ids, weights)
    assert_close(got, exact(x, routed, ids, weights, "swiglu").sum(1), 2e-3)
    assert sent == ["all-reduce f32[3,3,192]"]


def test_vmap_over_a_split_batch(put):
    x, w = normal((2, 3, 128), F32), jaxq.quantize(uneven((8, 128)), "nvfp4")
    layer = jax.vmap(functools.partial(jaxq.linear, act_format="fp8"), (0, None))
    got, sent = run_sharded(layer, put(x, "data"), put(w, "model"))
    assert_product(got, exact_product([oracle.quantize(each, "fp8").exact for each in x], w), 1e-5)
    assert not sent


def test_vmap_may_share_an_amax(put):
    x = uneven((8, 32))
    got = jax.jit(jax.vmap(lambda x: jaxq.fake_quantize(x, "fp8", axis_name="rows"), axis_name="rows"))(put(x, "data"))
    assert_same_bits(got, oracle.quantize(x, "fp8").values(F32))


def test_a_split_that_cuts_a_block_is_gathered_with_a_warning(put):
    x = uneven((4, 64))
    with pytest.warns(UserWarning, match="would cut its blocks of 32.*gathered"):
        q, sent = run_sharded(lambda x: jaxq.quantize(x, "mxfp4"), put(x, "data", "model"))
    assert_same_parts(q, oracle.quantize(x, "mxfp4"))
    assert "all-gather f32[2,64]" in sent, "the rows can stay split"


def test_training_on_a_split_sequence(put):
    x, w, g = (each.astype(F32) for each in operands(64, 32, 64))
    x, g, step = x.reshape(8, 8, 64), g.reshape(8, 8, 32), functools.partial(both_passes, recipe="fp8")
    got = jax.jit(step)(put(x, "data", "model"), put(w, "data"), put(g, "data", "model"))
    assert_alike(got[:3], jax.jit(step)(x, w, g)[:3])


def test_scanned_and_recomputed_layers(put):
    @jax.jit
    @jax.grad
    def gradient(weights, x):
        layer = jax.checkpoint(lambda x, w: (training.linear(x, w, transposed=True), None))
        return jax.lax.scan(layer, x, weights)[0].sum()

    weights, x = normal((2, 32, 32), F32), uneven((16, 32))
    got, sent = run_sharded(gradient, put(weights, None, "data"), put(x, "data"))
    assert_alike([got], [gradient(weights, x)])
    assert {each for each in sent if "s32" not in each} == {"all-gather u8[32,32]", "reduce-scatter f32[16,32]"}


def test_a_converted_nnx_model_runs_its_kernels(mesh, put):
    nnx = pytest.importorskip("flax.nnx")
    model, x = nnx.Sequential(nnx.Linear(32, 32, rngs=nnx.Rngs(0))), uneven((16, 32))
    jaxq.nnx.train_model(model, "fp8")
    gradient = nnx.jit(nnx.grad(lambda model, x: (model(x) * x).sum()))
    want = gradient(model, x)
    nnx.update(model, jax.tree.map(lambda each: put(each, "data"), nnx.state(model)))
    assert_alike(*map(jax.tree.leaves, (gradient(model, put(x, "data")), want)))


def test_a_kernel_that_cannot_be_split_says_so():
    mesh = jax.make_mesh((2, 4), ("data", "model"), (AxisType.Explicit, AxisType.Auto), devices=jax.devices("cpu"))
    x = jax.device_put(normal((8, 32)), jax.NamedSharding(mesh, jax.P("data")))
    with pytest.raises(ValueError, match="all Auto or all Explicit"):
        jax.jit(functools.partial(jaxq.amax, backend="triton")).lower(x)
