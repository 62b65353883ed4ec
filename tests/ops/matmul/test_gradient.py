"""The gradients of `linear`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxq
from jaxq.ops.matmul.mosaic.packed import gradient, tiles
from jaxq.runtime.device import HOPPER, device_for
from jaxq.runtime.transposes import with_transpose
from tests import oracle
from tests.ops.matmul.support import operands, uneven_weight
from tests.oracle import BF16, F32
from tests.support import assert_product, every_backend, normal, on_a_gpu_but

pytestmark = pytest.mark.unoptimized


def pulled_back(g, w, **options):
    x = jnp.zeros((*g.shape[:-1], w.shape[1]), BF16)
    return jax.vjp(lambda x: jaxq.linear(x, w, **options), x)[1](jnp.asarray(g))[0]


@every_backend
@pytest.mark.slow
def test_gradients_are_those_of_the_rounded_operands(backend):
    x, bias, cotangent = normal((6, 128), F32), normal(16, F32), normal((6, 16), F32, seed=3)
    _, w = operands(1, 16, 128)
    _, pull_back = jax.vjp(lambda x, w, bias: jaxq.linear(x, w, bias, act_format="fp8", backend=backend), x, w, bias)
    dx, dw, dbias = pull_back(jnp.asarray(cotangent))
    assert_product(dx, cotangent @ oracle.decode(w), 1e-5)
    assert_product(dbias, cotangent.sum(0, np.float64), 1e-5)
    assert not dw.scales.any()


def test_gradient_of_a_floating_point_weight():
    x, w = normal((6, 64), F32), normal((5, 64), F32, seed=1)
    dw = jax.grad(lambda w: jaxq.linear(x, w, act_format="mxfp4").sum())(w)
    assert_product(dw, np.ones((5, 6)) @ oracle.quantize(x, "mxfp4").exact, 1e-5)


@pytest.mark.parametrize("shape", [(3, 192, 320), pytest.param((700, 2624, 1088), marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize("name", on_a_gpu_but(oracle.FORMATS, "nvfp4", "int4_1x32"))
def test_the_gradient_in_bf16_rows(name, shape):
    g, w = normal((2, *shape[:2])), uneven_weight(*shape[1:], name)
    has_kernel = "jaxq_linear_map" in str(jax.make_jaxpr(functools.partial(pulled_back, backend="mosaic"))(g, w))
    assert has_kernel == (name not in ("fp8_1x128", "int4_1x32", "int4_1x128"))
    assert_product(pulled_back(g, w, backend="mosaic"), g.astype(np.float64) @ oracle.decode(w), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tile", [tile for row in tiles.read_table() if row["nvfp4"] and (tile := tiles.tile_of(row)).m > 32], ids=str
)
def test_every_tile_takes_a_transposed_weight(tile):
    device = dataclasses.replace(device_for(), sm_count=4)
    if device.capability != HOPPER or tile.n == 192:
        pytest.skip("needs a Hopper GPU, and columns that TMA can swizzle")
    g = normal((2 * tile.m - 3, 2624))
    for name in ("nvfp4", "fp8_128x128"):
        w = uneven_weight(2624, 576, name)
        got = jax.jit(functools.partial(gradient.transposed_linear, device=device, tile=tile))(g, w)
        assert_product(got, g.astype(np.float64) @ oracle.decode(w), 1e-5)


@pytest.mark.slow
def test_the_kernel_leaves_every_other_derivative_working():
    x, w = jnp.asarray(normal((2, 64))), jaxq.quantize(normal((64, 64), seed=1), "mxfp4")

    def derivatives(backend):
        def loss(x):
            return jnp.square(jaxq.linear(x, w, backend=backend).astype(F32)).sum()

        gradient = jax.grad(loss)
        return (
            jax.jvp(loss, (x,), (x,))[1],
            jax.jvp(gradient, (x,), (x,))[1],
            jax.grad(lambda x: gradient(x).astype(F32).sum())(x),
            jax.vmap(gradient)(jnp.stack([x, -x])),
        )

    for got, want in zip(derivatives("mosaic"), derivatives("xla"), strict=True):
        assert_product(got, np.asarray(want, np.float64), 1e-2)


def test_a_custom_transpose_is_batched_and_summed_over_shards():
    """This transpose is wrong by a factor of two, which shows that it ran."""

    def loss(x, w):
        return with_transpose(jnp.matmul, lambda g, w: 2 * g @ w.T, x, w).sum()

    x, w = normal((3, 4), F32), normal((8, 4, 2), F32, seed=1)
    want = np.broadcast_to(2 * w.sum(2)[:, None], (8, 3, 4))
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(x, w), want, rtol=1e-2)
    mesh = jax.make_mesh((8,), ("w",), (AxisType.Auto,), devices=jax.devices("cpu"))
    total = jax.shard_map(
        lambda x, w: jax.lax.psum(loss(x, w[0]), "w"), mesh=mesh, in_specs=(P(), P("w")), out_specs=P()
    )
    np.testing.assert_allclose(jax.jit(jax.grad(total))(x, w), want.sum(0), rtol=1e-4)
