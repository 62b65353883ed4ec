"""The ops under JAX's transformations and settings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxq
from tests import oracle
from tests.oracle import BF16, F32
from tests.support import assert_same_bits, assert_same_parts, normal, rmsquant_inputs

pytestmark = pytest.mark.unoptimized

_, *PARAMETERS = rmsquant_inputs((1, 256))


def product(x, backend):
    return jaxq.linear(x, jaxq.quantize(normal((16, 256)), "fp8"), act_format="fp8_row", backend=backend)


OPS = {
    "quantize": lambda x, backend: jaxq.dequantize(jaxq.quantize(x, "nvfp4", backend=backend), backend=backend),
    "fake_quantize": lambda x, backend: jaxq.fake_quantize(x, "fp8", backend=backend),
    "swiglu_qdq": lambda x, backend: jaxq.swiglu_qdq(x, x, backend=backend),
    "rmsquant": lambda x, backend: jaxq.rmsquant(x, *PARAMETERS, backend=backend)[0],
    "linear": product,
    "rotated_linear": lambda x, backend: jaxq.rotated_linear(
        x, jaxq.quantize_rotated(normal((16, 256))), backend=backend
    ),
}


def over_devices(function, out_specs=P("rows")):  # noqa: B008
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (AxisType.Auto,))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("rows"), out_specs=out_specs))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_vmap_shard_map_and_x64_change_nothing(name, backend):
    op = functools.partial(OPS[name], backend=backend)
    x = normal((jax.device_count(), 8, 256))
    want = np.stack([op(each) for each in x])
    assert_same_bits(jax.vmap(op, in_axes=1)(x.swapaxes(0, 1)), want)
    assert_same_bits(over_devices(op)(np.concatenate(x)), np.concatenate(want))
    with jax.enable_x64():
        assert_same_bits(op(x[0]), want[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear", "rotated_linear"])
def test_mosaic_under_vmap(name):
    x, op = normal((2, 8, 256)), functools.partial(OPS[name], backend="mosaic")
    assert_same_bits(jax.vmap(op)(x), np.stack([op(each) for each in x]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["linear", "rotated_linear"])
def test_mosaic_under_shard_map(name):
    x, op = normal((8 * jax.device_count(), 256)), functools.partial(OPS[name], backend="mosaic")
    assert_same_bits(over_devices(op)(x), op(x))


@pytest.mark.gpu
def test_a_gpu_process_can_still_compile_for_the_cpu():
    x = normal((8, 256))
    got = jax.jit(jaxq.act_qdq)(jax.device_put(x, jax.devices("cpu")[0]))
    assert_same_bits(got, oracle.act_qdq(x))


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_shards_share_their_amax(name, backend):
    x = normal((8, 64), F32) * np.geomspace(1, 100, 8, dtype=F32)[:, None]
    got = over_devices(lambda x: jaxq.fake_quantize(x, name, axis_name="rows", backend=backend))(x)
    assert_same_bits(got, oracle.quantize(x, name).values(F32))


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "fp8_32x32"])
def test_a_qarray_is_stacked_by_vmap_and_sliced_by_scan(name):
    x = normal((3, 40, 64), F32) * F32([1, 10, 100])[:, None, None]
    stack = jax.vmap(lambda x: jaxq.quantize(x, name))(x)
    want = [oracle.quantize(each, name) for each in x]
    assert stack.shape == x.shape
    assert_same_parts(jax.tree.map(lambda leaf: leaf[1], stack), want[1])
    values = np.stack([each.values(F32) for each in want])
    assert_same_bits(jax.lax.map(jaxq.dequantize, stack), values)
    assert_same_bits(jaxq.dequantize(stack), values)


def test_rounding_has_the_gradient_of_the_identity(backend):
    x, cotangent = np.array([[0, -0.0, 1e4, 0.3] * 8], BF16), normal((1, 32))
    for op in (
        lambda x: jaxq.fake_quantize(x, "fp8", scale=1.0, backend=backend),
        lambda x: jaxq.act_qdq(x, backend=backend),
    ):
        y, pull_back = jax.vjp(op, x)
        assert_same_bits(y, op(x))
        assert_same_bits(pull_back(jnp.asarray(cotangent))[0], cotangent)


def test_a_qarray_is_a_constant(backend):
    gradient = jax.grad(lambda x: jaxq.dequantize(jaxq.quantize(x, "fp8_row", backend=backend)).sum())(
        normal((2, 8), F32)
    )
    assert not gradient.any()
