"""Packed NNX layers keep their kernels' annotations."""

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxq
from tests.oracle import F32
from tests.support import normal

nnx = pytest.importorskip("flax.nnx")
pytestmark = pytest.mark.unoptimized


@pytest.fixture(autouse=True)
def mesh():
    mesh = jax.make_mesh((2, 4), ("data", "model"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield mesh


def split(*names, **metadata):
    return {"kernel_metadata": {"out_sharding": names, **metadata}, "use_bias": False}


def specs_of(layer):
    return nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(layer)))


@pytest.mark.parametrize(
    ("name", "width", "codes", "scales"),
    [
        ("mxfp4", 128, P("data", "model"), P("data", "model")),
        ("mxfp4", 64, P("data", None), P("data", None)),  # Four shards would cut its blocks of 32.
        ("fp8_row", 64, P("data", "model"), P("data", None)),
        ("fp8_128x128", 512, P(None, "model"), P(None, "model")),
    ],
)
def test_parts_are_split_as_the_kernel_was(name, width, codes, scales):
    model = nnx.eval_shape(
        lambda: jaxq.nnx.quantize_model(nnx.Linear(width, 16, **split("model", "data"), rngs=nnx.Rngs(0)), name)
    )
    assert specs_of(model) == {"codes": codes, "scales": scales}


def test_a_scanned_stack_with_logical_names_is_placed_and_runs(mesh):
    along = {nnx.PARTITION_NAME: "layers"}
    annotated = split("heads", None, "embed", sharding_rules=(("layers", "data"), ("heads", "model"), ("embed", None)))

    @nnx.vmap(transform_metadata=along)
    def build(key):
        return nnx.LinearGeneral((4, 16), 64, axis=(-2, -1), **annotated, rngs=nnx.Rngs(key))

    @nnx.scan(out_axes=nnx.Carry, transform_metadata=along)
    def through(x, layer):
        return layer(x.reshape(-1, 4, 16))

    stack, x = jaxq.nnx.quantize_model(build(jax.random.split(jax.random.key(0))), "nvfp4"), normal((8, 64), F32)
    state, want = nnx.state(stack), x
    for weight in np.asarray(jaxq.dequantize(stack.quantized_weight(), F32), np.float64):
        want = want @ weight.T
    nnx.update(stack, jax.device_put(state, nnx.get_named_sharding(state, mesh)))
    assert stack.codes[...].addressable_shards[0].data.shape == (1, 64, 8)
    assert stack.scales[...].addressable_shards[0].data.shape == (1, 64, 1)
    np.testing.assert_allclose(nnx.jit(through)(x, stack), want, atol=1e-5)
