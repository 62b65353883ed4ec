"""`LinearGeneral`, `Einsum` and attention are converted, and an export loads back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxq
from tests import oracle
from tests.oracle import F32
from tests.support import assert_product, assert_same_bits, normal

pytestmark = pytest.mark.unoptimized


def options():
    return {"bias_init": nnx.initializers.normal(), "rngs": nnx.Rngs(0)}


# The layer, x's shape, and the kernel's axes in the order of batch, outputs and inputs, with how many are inputs.
LAYERS = {
    "heads": (lambda: nnx.LinearGeneral(32, (2, 8), **options()), (3, 32), (1, 2, 0), 1),
    "merged heads": (lambda: nnx.LinearGeneral((2, 16), 8, axis=(-2, -1), **options()), (3, 2, 16), (2, 0, 1), 2),
    "einsum": (lambda: nnx.Einsum("td,ndh->tnh", (2, 32, 8), (2, 8), **options()), (3, 32), (0, 2, 1), 1),
    "experts": (lambda: nnx.Einsum("ted,edf->tef", (2, 32, 8), **options()), (3, 2, 32), (0, 2, 1), 1),
}


def rounded(values, order, inputs):
    """In MXFP8, whose blocks lie along the last axes of that order."""
    moved = np.asarray(values).transpose(order)
    rows = np.ascontiguousarray(moved).reshape(-1, np.prod(moved.shape[-inputs:]))
    return oracle.quantize(rows, "mxfp8").exact.astype(F32).reshape(moved.shape).transpose(np.argsort(order))


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_computes_what_flaxs_does_on_rounded_operands(kind):
    make, shape, order, inputs = LAYERS[kind]
    layer, x, run = make(), normal(shape, F32), nnx.jit(lambda layer, x: layer(x))
    by_hand = nnx.clone(layer)
    by_hand.kernel[...] = rounded(layer.kernel[...], order, inputs)
    by_hand.precision = "highest"
    want, on_rounded_x = (np.asarray(by_hand(each)) for each in (x, rounded(x, range(x.ndim), inputs)))
    assert_product(run(jaxq.nnx.quantize_model(nnx.clone(layer), "mxfp8"), x), want, 1e-3)
    assert_product(run(jaxq.nnx.train_model(layer, "mxfp8"), x), on_rounded_x, 1e-3)
    assert_product(run(jaxq.nnx.quantize_model(layer, "mxfp8", act_format="mxfp8"), x), on_rounded_x, 1e-3)
    assert (type(layer), layer.quantized_weight().shape[-1]) == (jaxq.nnx.PackedGeneral, 32)


def test_layers_that_cannot_be_converted_stay_as_they_are():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.LinearGeneral(8, 8, dot_general=lambda *args, **options: 0, rngs=rngs),
        nnx.Einsum("td,d->td", (8,), kernel_init=nnx.initializers.ones, rngs=rngs),
        nnx.Einsum("...d,...d->...", (4, 8), rngs=rngs),
        nnx.LinearGeneral(7, 8, rngs=rngs),
        nnx.vmap(lambda key: nnx.LinearGeneral(8, 8, rngs=nnx.Rngs(key)), out_axes=1)(jax.random.split(rngs())),
    )
    with pytest.raises(ValueError, match="holds no"):
        jaxq.nnx.quantize_model(model, "nvfp4")


@pytest.mark.parametrize("wrapper", [nnx.WeightNorm, nnx.SpectralNorm])
def test_a_kernel_that_a_wrapper_rescales_stays_a_parameter(wrapper):
    model = nnx.Sequential(wrapper(nnx.Linear(8, 8, **options()), rngs=nnx.Rngs(0)))
    assert "layers.0.layer_instance.kernel" in jaxq.nnx.export(jaxq.nnx.train_model(model, "fp8"))
    assert type(jaxq.nnx.quantize_model(model, "fp8").layers[0].layer_instance) is jaxq.nnx.Linear


def test_load_names_what_stays_abstract():
    def make():
        return nnx.Sequential(nnx.Linear(8, 8, **options()), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))

    with pytest.warns(UserWarning, match="'layers.1.rngs.count' still has no value"):
        jaxq.nnx.load(nnx.eval_shape(make), jaxq.nnx.export(make()))


def test_autocast_updates_a_models_variables():
    model = nnx.Sequential(
        nnx.BatchNorm(8, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Linear(8, 8, **options())
    )
    plain, x = nnx.clone(model), normal((4, 8), F32)
    nnx.jit(jaxq.autocast(lambda model, x: model(x), "fp8"))(model, x)
    nnx.jit(lambda model, x: model(x))(plain, x)
    assert model.layers[1].rngs.count[...] == 1
    assert_product(model.layers[0].mean[...], np.asarray(plain.layers[0].mean[...]), 1e-6)
    with pytest.raises(ValueError, match="adds or removes variables"):
        jaxq.autocast(lambda model, x: setattr(model, "x", nnx.Intermediate(x)), "fp8")(model, x)


class Model(nnx.Module):
    def __init__(self, seed=0, width=32):
        rngs = nnx.Rngs(seed)
        self.blocks = nnx.vmap(lambda key: nnx.MultiHeadAttention(2, 32, decode=False, rngs=nnx.Rngs(key)))(
            jax.random.split(rngs())
        )
        self.norm, self.up = nnx.RMSNorm(32, rngs=rngs), nnx.Linear(32, width, rngs=rngs)
        self.lm_head = nnx.Linear(width, 5, rngs=rngs)

    def __call__(self, x):
        x = nnx.scan(lambda x, block: x + block(x), out_axes=nnx.Carry)(x, self.blocks)
        return self.lm_head(self.up(self.norm(x)))


X = normal((1, 4, 32), F32)


@pytest.mark.parametrize("recipe", ["nvfp4", pytest.param("fp8", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_an_export_loads_back(recipe, tmp_path):
    model, run = jaxq.nnx.train_model(Model(), recipe), nnx.jit(lambda model: model(X))
    assert type(model.blocks.query) is jaxq.nnx.LinearGeneral
    jaxq.save(jaxq.nnx.export(model), tmp_path)
    loaded = jaxq.nnx.load(nnx.eval_shape(Model), tmp_path)
    jaxq.nnx.quantize_model(model, recipe, act_format=model.up.recipe.activation)
    jax.tree.map(assert_same_bits, *(jaxq.nnx.export(each)["blocks.out.weight"].codes for each in (loaded, model)))
    assert_same_bits(run(loaded), run(model))


def test_an_export_of_another_model_changes_nothing():
    tensors, model = jaxq.nnx.export(Model(1)), Model(width=16)
    before = jnp.copy(model.blocks.out.kernel[...])
    with pytest.raises(ValueError, match=r"'norm.scale' is missing, 'other' has no place, .* has shape \(32, 5\)"):
        jaxq.nnx.load(model, {name.replace("norm.scale", "other"): each for name, each in tensors.items()})
    assert_same_bits(model.blocks.out.kernel[...], before)
    with pytest.raises(ValueError, match="packed already"):
        jaxq.nnx.load(jaxq.nnx.quantize_model(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), "fp8"), tensors)
