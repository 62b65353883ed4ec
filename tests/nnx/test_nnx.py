"""The Flax NNX layers, and that a model learns in them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxq
from benchmarks import small_model
from tests import oracle
from tests.oracle import BF16, F16, F32
from tests.support import assert_product, assert_same_bits, exact_product, normal

pytestmark = pytest.mark.unoptimized


class Attention(nnx.Module):
    """It has the names of projections that engines fuse, with weights of unlike sizes."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.q_proj, self.k_proj, self.v_proj, self.lm_head = (nnx.Linear(128, 128, rngs=rngs) for _ in range(4))
        self.k_proj.kernel[...] *= 3

    def __call__(self, x):
        return self.lm_head(self.q_proj(x) * self.k_proj(self.k_proj(x)) + self.v_proj(x))


X = normal((8, 128), F32)


def test_a_layer_stands_in_for_flaxs():
    ours, theirs = jaxq.nnx.Linear(128, 16, recipe="fp8_row", rngs=nnx.Rngs(0)), nnx.Linear(128, 16, rngs=nnx.Rngs(0))
    jax.tree.map(assert_same_bits, nnx.state(ours), nnx.state(theirs))
    rounded = [oracle.quantize(np.ascontiguousarray(each), "fp8_row").exact for each in (X, theirs.kernel[...].T)]
    assert_product(ours(X), exact_product(*rounded), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["fp8_delayed", jaxq.training.get_recipe("mxfp4", stochastic=True)], ids=["delayed", "keys"]
)
def test_a_resumed_run_continues_bit_for_bit(recipe):
    def start():
        model = jaxq.nnx.train_model(Attention(), recipe, skip=("lm_head", "[qv]_proj"))
        return model, nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(nnx.remat(lambda model: jnp.square(model(x)).mean()))(model))
        jaxq.nnx.advance(model)

    def arrays(run):
        return jax.tree.map(lambda each: jnp.copy(each[...]), nnx.state(run))

    first, second = start(), start()
    step(*first, 8 * X)
    nnx.update(second, arrays(first))
    for run in (first, second):
        step(*run, X)
    assert jax.tree.all(jax.tree.map(jnp.array_equal, arrays(first), arrays(second)))
    assert not jnp.array_equal(first[0].k_proj.kernel[...], Attention().k_proj.kernel[...])
    assert (type(first[0].k_proj), type(first[0].q_proj)) == (jaxq.nnx.Linear, nnx.Linear)


@pytest.mark.parametrize("recipe", ["fp8", "fp8_block", "nvfp4"])
def test_an_export_holds_the_weights_that_the_model_saw(recipe, tmp_path):
    model = jaxq.nnx.train_model(Attention(), recipe)
    jaxq.save(jaxq.nnx.export(model), tmp_path)
    saved, act_format = jaxq.load(tmp_path), jaxq.training.get_recipe(recipe).activation.name
    assert_same_bits(saved["lm_head.kernel"], model.lm_head.kernel[...])
    for name in ("q_proj", "k_proj"):
        layer, values = getattr(model, name), oracle.decode(saved[f"{name}.weight"])
        np.testing.assert_array_equal(values, oracle.decode(layer.quantized_weight()))
        assert_product(layer(X), exact_product(oracle.quantize(X, act_format).exact, values), 1e-3)


def test_packing_a_model_for_inference():
    model = Attention()
    kernel = np.ascontiguousarray(model.q_proj.kernel[...].T)
    jaxq.nnx.quantize_model(model, "nvfp4")
    got = nnx.jit(lambda model: model.q_proj(X))(model)
    assert_product(got, exact_product(X, oracle.quantize(kernel, "nvfp4").exact), 1e-5)
    assert set(nnx.state(model, nnx.Param)["q_proj"]) == {"bias"}
    with pytest.raises(ValueError, match=r"no nnx\.Linear"):
        jaxq.nnx.quantize_model(model, "fp8")


def test_a_rotated_layer_stands_in_for_a_norm_and_a_layer():
    layer, norm = nnx.Linear(128, 64, rngs=nnx.Rngs(0)), nnx.RMSNorm(128, epsilon=0.5, rngs=nnx.Rngs(0))
    layer.bias[...], norm.scale[...] = 0.1 * normal(64, F32), normal(128, F32)
    fused, want = jaxq.nnx.RotatedLinear(layer, norm, seed=3), layer(norm(X))
    assert 0.01 < jnp.square(nnx.jit(lambda fused: fused(X))(fused) - want).sum() / jnp.square(want).sum() < 0.025
    assert set(nnx.grad(lambda fused: fused(X).sum())(fused)) == {"bias", "scale"}
    other = jaxq.nnx.RotatedLinear(layer, norm, seed=4)
    nnx.update(other, nnx.state(fused))
    assert_same_bits(other(X), fused(X))
    with pytest.raises(TypeError, match="norm is a LayerNorm"):
        jaxq.nnx.RotatedLinear(layer, nnx.LayerNorm(128, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize(
    ("layer_options", "norm_options", "x"),
    [
        ({"dtype": F16}, {}, 1e5 * normal((4, 64), F32)),
        ({"param_dtype": BF16}, {}, normal((4, 64))),
        ({"param_dtype": BF16}, {"dtype": BF16}, normal((4, 64), F32)),
    ],
)
def test_a_rotated_layer_has_the_types_of_those_that_it_fuses(layer_options, norm_options, x):
    layer, norm = (
        nnx.Linear(64, 32, rngs=nnx.Rngs(0), **layer_options),
        nnx.RMSNorm(64, rngs=nnx.Rngs(0), **norm_options),
    )
    fused = jaxq.nnx.RotatedLinear(layer, norm)
    got, want = np.asarray(fused(x)), np.asarray(layer(norm(x)))
    assert (fused.in_features, fused.out_features, got.dtype) == (64, 32, want.dtype)
    assert np.square((got - want).astype(F32)).sum() < 0.03 * np.square(want.astype(F32)).sum()


def test_a_rotated_layer_refuses_what_it_would_not_compute():
    rngs = nnx.Rngs(0)
    layer, stack = nnx.Linear(64, 8, rngs=rngs), nnx.vmap(lambda key: nnx.Linear(64, 8, rngs=nnx.Rngs(key)))
    for error, message, modules in (
        (TypeError, "layer is a LoRALinear", [nnx.LoRALinear(64, 8, lora_rank=2, rngs=rngs)]),
        (ValueError, "under nnx.vmap", [stack(jax.random.split(rngs()))]),
        (ValueError, r"reduction_axes=\(0, 1\)", [layer, nnx.RMSNorm(64, reduction_axes=(0, 1), rngs=rngs)]),
        (ValueError, "feature_axes=0", [layer, nnx.RMSNorm(64, feature_axes=0, rngs=rngs)]),
        (ValueError, "axis_name='model'", [layer, nnx.RMSNorm(64, axis_name="model", rngs=rngs)]),
        (ValueError, "norm.scale has shape", [layer, nnx.RMSNorm(32, rngs=rngs)]),
    ):
        with pytest.raises(error, match=message):
            jaxq.nnx.RotatedLinear(*modules)


def test_a_rotated_weight_is_exported():
    layer = jaxq.nnx.RotatedLinear(nnx.Linear(64, 8, rngs=nnx.Rngs(0)))
    want = {"bias": layer.bias[...], **layer.quantized_weight()._asdict()}
    got = jaxq.nnx.export(nnx.Sequential(layer))
    jax.tree.map(assert_same_bits, got, {f"layers.0.{name}": value for name, value in want.items()})


def test_a_stack_of_layers():
    stack = nnx.vmap(lambda key: nnx.Linear(128, 128, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0)))
    through = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
    want = through(X, stack)
    for convert in (jaxq.nnx.train_model, jaxq.nnx.quantize_model):
        assert 0 < jnp.linalg.norm(through(X, convert(stack, "fp8")) - want) < 0.07 * jnp.linalg.norm(want)


def test_a_stack_along_a_later_axis_is_refused():
    stack = nnx.vmap(lambda key: nnx.Linear(32, 64, rngs=nnx.Rngs(key)), out_axes=1)(
        jax.random.split(jax.random.key(0))
    )
    with pytest.raises(ValueError, match=r"Linear\(32, 64\) has a kernel of \(32, 2, 64\).*out_axes=0"):
        jaxq.nnx.quantize_model(stack, "fp8")
    assert type(stack) is nnx.Linear


@pytest.mark.slow
@pytest.mark.gpu  # On a CPU, `tests/transform` trains such a model.
def test_a_tiny_transformer_learns_real_text():
    size = small_model.Size(layers=1, width=64, context=32, batch=8, steps=80)
    (_, plain), (_, fp8), (_, fp4) = (small_model.train(size, recipe) for recipe in (None, "fp8", "nvfp4"))
    first, final = plain[0], np.mean(plain[-10:])
    assert final < 0.6 * first
    assert np.mean(fp8[-10:]) == pytest.approx(final, rel=0.01)
    assert np.mean(fp4[-10:]) == pytest.approx(final, rel=0.05)


def test_a_data_parallel_step():
    @nnx.jit
    def step(model, x):
        gradients = nnx.grad(lambda model: jnp.square(model(x)).mean())(model)
        jaxq.nnx.advance(model)
        return gradients["kernel"][...], model.scaling[...]

    def layer():
        return jaxq.nnx.Linear(128, 16, recipe="fp8_delayed", rngs=nnx.Rngs(0))

    want = step(layer(), X)
    with jax.set_mesh(jax.make_mesh((8,), ("data",), devices=jax.devices("cpu"))):
        got = step(layer(), jax.device_put(X, jax.P("data")))
    for each, other in zip(got, want, strict=True):
        assert_product(each, np.asarray(other), 1e-3)


def test_a_scan_over_micro_batches():
    @nnx.jit
    def step(model):
        nnx.grad(lambda model: jax.lax.map(model, X.reshape(2, 4, 128)).sum())(model)
        jaxq.nnx.advance(model)

    step(model := jaxq.nnx.Linear(128, 16, recipe="fp8_delayed", rngs=nnx.Rngs(0)))
    assert model.scaling[:, 1].tolist() == [np.abs(X).max(), np.abs(model.kernel[...]).max(), 1]
