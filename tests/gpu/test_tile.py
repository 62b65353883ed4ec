"""`jaxq.tile`, from a user's own Pallas kernel."""

import warnings

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

import jaxq
from tests import oracle
from tests.oracle import BF16, F16, F32
from tests.support import assert_same_bits, normal

plgpu = pytest.importorskip("jax.experimental.pallas.triton")

TILE = (32, 128)


def map_tiles(function, x, dtype):
    def kernel(x_ref, y_ref):
        y_ref[...] = function(x_ref[...])

    spec = pl.BlockSpec(TILE, lambda i: (i, 0))
    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, dtype),
        grid=(len(x) // TILE[0],),
        in_specs=[spec],
        out_specs=spec,
        compiler_params=plgpu.CompilerParams(),
        interpret=jax.default_backend() == "cpu",
    )
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # JAX's, about Pallas Triton.
        return call(x)


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.gpu)])
def ptx(request):
    return request.param


@pytest.mark.parametrize("name", oracle.FORMATS)
@pytest.mark.slow
def test_a_tile_is_quantized_like_an_array(name, ptx):
    x = (normal((64, 128), F32) * np.geomspace(1e-3, 1e3, 64, dtype=F32)[:, None]).astype(F16)
    want = np.concatenate([oracle.quantize(tile, name).values(BF16) for tile in np.split(x, 2)])
    assert_same_bits(map_tiles(lambda tile: jaxq.tile.fake_quantize(tile, name, dtype=BF16, ptx=ptx), x, BF16), want)
    round_trip = map_tiles(
        lambda tile: jaxq.tile.dequantize(jaxq.tile.quantize(tile, name, ptx=ptx), BF16, ptx=ptx), x, BF16
    )
    assert_same_bits(round_trip, want)


def test_masked_elements_count_as_zero(ptx):
    x = normal(TILE)
    x[:, 100:] = 0
    want = oracle.quantize(x, "nvfp4").values(BF16)
    x[:, 100:] = np.nan

    def masked(tile):
        return jaxq.tile.fake_quantize(tile, "nvfp4", mask=jax.lax.broadcasted_iota(np.int32, TILE, 1) < 100, ptx=ptx)

    assert_same_bits(map_tiles(masked, x, BF16), want)


def test_fixed_scale(ptx):
    x = normal((64, 128))
    got = map_tiles(lambda tile: jaxq.tile.fake_quantize(tile, "nvfp4", scale=0.01, ptx=ptx), x, BF16)
    assert_same_bits(got, oracle.quantize(x, "nvfp4", scale=0.01).values(BF16))
