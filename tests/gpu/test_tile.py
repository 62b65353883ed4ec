"""`jaxq.tile`, from a user's own Pallas kernel."""

import functools
import warnings

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxq
from jaxq.runtime import private_jax
from tests import oracle
from tests.oracle import BF16, F16, F32
from tests.support import assert_same_bits, normal, on_a_gpu_but

TILE = (128, 128)
ON_A_GPU = {"triton with PTX": {"ptx": True}, "wgmma": {"layout": "wgmma"}}
OPTIONS = {"triton": {}, "strided": {"layout": "strided"}, **ON_A_GPU}


def in_triton(function, x, dtype):
    triton = pytest.importorskip("jax.experimental.pallas.triton")

    def kernel(x_ref, y_ref):
        y_ref[...] = function(x_ref[...])

    spec = pl.BlockSpec(TILE, lambda i: (i, 0))
    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, dtype),
        grid=(len(x) // TILE[0],),
        in_specs=[spec],
        out_specs=spec,
        compiler_params=triton.CompilerParams(num_warps=8),
        interpret=jax.default_backend() == "cpu",
    )
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # JAX's, about Pallas Triton.
        return call(x)


def in_mosaic(function, x, dtype, *, layout, interpret=None, semantics=plgpu.LoweringSemantics.Warpgroup):
    """One CTA, with a warpgroup for each tile."""

    def kernel(x_gmem, y_gmem):
        rows = pl.ds(jax.lax.axis_index("warpgroup") * TILE[0], TILE[0])
        if layout == "wgmma":
            tile = plgpu.load(x_gmem.at[rows], layout=plgpu.Layout.WGMMA, optimized=False)
        else:
            tile = x_gmem[rows]
        y_gmem[rows] = function(tile).astype(F32)  # From jax 0.12, an accumulator's rows must fill whole sectors.

    interpret = jax.default_backend() == "cpu" if interpret is None else interpret
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(x.shape, F32),
        num_threads=len(x) // TILE[0],
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(lowering_semantics=semantics),
        interpret=private_jax.mosaic_interpreter() if interpret else None,
    )(x).astype(dtype)


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.gpu] if name in ON_A_GPU else []) for name in OPTIONS])
def options(request):
    return OPTIONS[request.param]


@pytest.fixture
def map_tiles(options):
    return functools.partial(in_mosaic, layout=options["layout"]) if "layout" in options else in_triton


@pytest.mark.parametrize(
    "name", on_a_gpu_but(["fp8", "fp8_row", "fp8_32x32", "nvfp4", "mxfp6", "int4_1x32"], "fp8_row", "nvfp4")
)
@pytest.mark.slow
def test_a_tile_is_quantized_like_an_array(name, options, map_tiles):
    x = (normal((256, 128), F32) * np.geomspace(1e-3, 1e3, 256, dtype=F32)[:, None]).astype(F16)
    want = np.concatenate([oracle.quantize(tile, name).values(BF16) for tile in np.split(x, 2)])
    assert_same_bits(map_tiles(lambda tile: jaxq.tile.fake_quantize(tile, name, dtype=BF16, **options), x, BF16), want)
    # Mosaic has no layout for 16 scales, nor `wgmma`'s for packed codes.
    unstored = {None: (), "strided": ("fp8_32x32",), "wgmma": ("fp8_32x32", "nvfp4", "int4_1x32")}
    if name not in ("mxfp6", *unstored[options.get("layout")]):

        def round_trip(tile):
            return jaxq.tile.dequantize(jaxq.tile.quantize(tile, name, **options), BF16, **options)

        assert_same_bits(map_tiles(round_trip, x, BF16), want)


@pytest.mark.unoptimized
def test_masked_elements_count_as_zero_under_a_fixed_scale(options, map_tiles):
    x = normal(TILE)
    x[x > 2] = 0
    want = oracle.quantize(x, "nvfp4", scale=0.01).values(BF16)
    x[x == 0] = 1e30

    def masked(tile):
        return jaxq.tile.fake_quantize(tile, "nvfp4", scale=0.01, mask=tile < 3, **options)

    assert_same_bits(map_tiles(masked, x, BF16), want)


def test_a_layout_that_is_not_known():
    with pytest.raises(ValueError, match="'strided' or 'wgmma'"):
        jaxq.tile.fake_quantize(normal(TILE), "fp8", layout="tiled")
