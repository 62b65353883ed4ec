"""`quantize`, `dequantize`, `fake_quantize` and `act_qdq` give the oracle's bits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxq
from tests import oracle
from tests.oracle import BF16, F16, F32
from tests.support import (
    assert_same_bits,
    assert_same_parts,
    every_pattern,
    normal,
    on_a_gpu_but,
    swept_formats,
    whole_bytes,
)

NAMES = list(oracle.FORMATS)


def check(x, name, backend, *, scale=None, rule=None):
    format = name if rule is None else dataclasses.replace(jaxq.get_format(name), rule=rule)
    want = oracle.quantize(x, name, scale=scale, rule=rule)
    q = jaxq.quantize(x, format, scale=scale, backend=backend)
    assert q.shape == x.shape
    assert_same_parts(q, want)
    assert_same_bits(jaxq.dequantize(q, backend=backend), want.values(x.dtype))
    assert_same_bits(jaxq.fake_quantize(x, format, scale=scale, backend=backend), want.values(x.dtype))


def test_the_table_has_the_oracles_formats():
    assert list(jaxq.format_names()) == NAMES


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("name", ["fp8", "fp8_e5m2"])
@pytest.mark.slow
def test_fp8_casts_of_every_pattern(name, dtype, backend):
    check(every_pattern(dtype).reshape(256, 256), name, backend, scale=1.0)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.slow
def test_e2m1_casts_of_every_pattern(dtype, backend):
    x = every_pattern(dtype)
    x = x[np.abs(x.view(np.int16) & 0x7FFF) < np.array(8, dtype).view(np.int16)]
    pairs = np.stack([x, np.full_like(x, 6)], axis=1)  # The 6 holds the scale at 1 under `floor`.
    check(pairs, "mxfp4", backend, rule="floor")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", on_a_gpu_but([BF16, F16], BF16))
@swept_formats()
def test_every_pattern_in_blocks(name, dtype, backend):
    """In order, each block has its own magnitude: subnormals, the largest values, infinities and NaNs included."""
    x = every_pattern(dtype).reshape(256, 256)
    check(x, name, backend)
    finite = np.where(np.isfinite(x.astype(F32)), x, np.zeros_like(x))
    check(np.random.default_rng(0).permutation(finite.ravel()).reshape(x.shape), name, backend)


@swept_formats()
@pytest.mark.slow
def test_f32_of_every_magnitude_with_partial_blocks(name, backend):
    for exponent in (-149, -140, -128, -120, -110, -60, 0, 17, 100, 125):
        check(np.ldexp(normal((2, 133, whole_bytes(name, 202)), F32, seed=abs(exponent)), exponent), name, backend)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "even"])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp8_e5m2", "mxfp4"])
def test_e8m0_rules_beside_each_boundary(name, rule, backend):
    boundaries = np.ldexp(F32([[1], [1.5], [1.75], [1.875], [1.9375]]), np.arange(-135, 128)).view(np.int32)
    x = np.stack([boundaries - 1, boundaries, boundaries + 1]).view(F32).reshape(-1, 1)
    check(x * F32([[-1, 0.3]]), name, backend, rule=rule)


@pytest.mark.slow
@given(
    name=st.sampled_from(NAMES),
    leading=st.lists(st.integers(1, 3), max_size=2),
    rows=st.integers(1, 140),
    pairs=st.integers(1, 300),
    dtype=st.sampled_from([F32, F16, BF16]),
    exponent=st.integers(-30, 12),
)
def test_any_shape(backend, name, leading, rows, pairs, dtype, exponent):
    check(np.ldexp(normal((*leading, rows, whole_bytes(name, 2 * pairs)), F32), exponent).astype(dtype), name, backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [("fp8", (1,)), ("fp8_32x32", (77,)), ("nvfp4", (34,)), ("fp8_row", (3, 20001)), ("fp8", (300, 701))],
)
def test_vectors_and_long_rows(name, shape, backend):
    check(normal(shape), name, backend)


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_fixed_scale_as_number_or_array(name, backend):
    for scale in (0.003, np.array([0.37], F32), F32(1e-30), F32(1e30)):
        x = normal((5, 48), F32)
        want = oracle.quantize(x, name, scale=np.squeeze(scale))
        assert_same_parts(jaxq.quantize(x, name, scale=scale, backend=backend), want)


@pytest.mark.slow
def test_division_is_correctly_rounded_beside_ties(backend):
    """Values within an ulp of a tie times their row's scale, where an approximate quotient picks the wrong code."""
    grid = np.arange(127, dtype=np.uint8).view(oracle.E4M3).astype(F32)
    amax = np.exp(20 * normal((2048, 1), np.float64).clip(-3, 3)).astype(F32)
    ties = ((grid[1:] + grid[:-1]) / 2 * (amax / F32(448))).view(np.int32)
    check(np.hstack([amax, (ties - 1).view(F32), -ties.view(F32), (ties + 1).view(F32)]), "fp8_row", backend)


@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (2, 0, 32), (0,)])
@pytest.mark.parametrize("name", ["fp8", "fp8_row", "fp8_128x128", "nvfp4"])
@pytest.mark.slow
def test_empty(name, shape, backend):
    x = np.zeros(shape, BF16)
    assert jaxq.dequantize(jaxq.quantize(x, name, backend=backend), backend=backend).shape == shape
    assert jaxq.fake_quantize(x, name, backend=backend).shape == shape


@pytest.mark.parametrize("name", ["fp8_e5m2", "mxfp8", "mxfp4", "nvfp4"])
def test_every_stored_code_with_every_stored_scale(name, backend):
    format = jaxq.get_format(name)
    every_byte = np.arange(256, dtype=np.uint8)
    codes = np.tile(every_byte, (256, 1)).view(format.codes_dtype)
    if format.per_tensor:
        q = jaxq.QArray.from_parts(codes, 0.5, name)
    else:
        across = 256 * format.codes_per_byte // format.block[1]
        scales = np.repeat(every_byte[:, None], across, 1).view(format.scale_dtype)
        q = jaxq.QArray.from_parts(codes, scales, name, global_scale=0.25 if format.two_level else None)
    with np.errstate(all="ignore"):
        exact = oracle.decode(q)
        want = np.where(np.isinf(exact), exact.astype(F32), oracle.cast(exact.astype(F32), F32))
    assert_same_bits(jaxq.dequantize(q, F32, backend=backend), want)


def test_each_expert_has_its_own_global_scale(backend):
    experts = [oracle.quantize(normal((5, 32), F32, seed) * 10**seed, "nvfp4") for seed in range(3)]
    codes, scales, global_scale = (
        np.stack([getattr(q, part) for q in experts]) for part in ("codes", "scales", "global_scale")
    )
    q = jaxq.QArray.from_parts(codes, scales, "nvfp4", global_scale=global_scale)
    assert_same_bits(jaxq.dequantize(q, backend=backend), np.stack([each.values(BF16) for each in experts]))


@pytest.mark.parametrize("tile", [(32, 64), (128, 128), (24, 48), (256, 256)])
@pytest.mark.slow
def test_nvfp4_global_scale_per_tile(tile, backend):
    x = (normal((150, 208), F32) * np.geomspace(1e-3, 1e3, 208, dtype=F32)).astype(BF16)
    want = np.block(
        [
            [
                oracle.quantize(x[top : top + tile[0], left : left + tile[1]], "nvfp4").values(BF16)
                for left in range(0, 208, tile[1])
            ]
            for top in range(0, 150, tile[0])
        ]
    )
    got = jaxq.fake_quantize(x.reshape(2, 75, 208), "nvfp4", tile=tile, backend=backend)
    assert_same_bits(got, want.reshape(2, 75, 208))


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_act_qdq_of_every_pattern(dtype, backend):
    x = every_pattern(dtype).reshape(4, 16, 1024)
    assert_same_bits(jaxq.act_qdq(x, backend=backend), oracle.act_qdq(x))


def test_amax(backend):
    x = normal((130, 257))
    assert_same_bits(jaxq.amax(x, backend=backend), np.abs(x.astype(F32)).max())
    x[77, 5] = np.nan
    assert np.isnan(jaxq.amax(x, backend=backend))
    assert jaxq.amax(x[:0], backend=backend) == 0


@pytest.mark.parametrize(
    ("name", "top", "low", "high"), [("fp8", 448, 1.0, 1.125), ("mxfp4", 6, 2.0, 3.0), ("mxfp4", 6, 0.0, 0.5)]
)
def test_stochastic_rounding_is_unbiased(name, top, low, high, backend):
    value = low + 0.3 * (high - low)
    x = np.full((512, 32), -value, F32)
    x[:, 0] = top
    got = np.asarray(jaxq.fake_quantize(x, name, key=jax.random.key(0), backend=backend))
    assert (got[:, 0] == top).all()
    assert set(np.unique(got[:, 1:])) == {-low, -high}
    assert abs(got[:, 1:].mean() + value) < 0.015 * (high - low)  # Four standard errors.


def test_stochastic_rounding_depends_on_the_key_alone(backend):
    x, key = normal((37, 96)), jax.random.key(1)
    want = jaxq.fake_quantize(x, "nvfp4", key=key, backend="xla")
    assert_same_bits(jaxq.dequantize(jaxq.quantize(x, "nvfp4", key=key, backend=backend)), want)
    assert not jnp.array_equal(jaxq.fake_quantize(x, "nvfp4", key=jax.random.key(2), backend="xla"), want)


def test_scale_layout():
    scales = np.random.default_rng(0).integers(1, 255, (2, 130, 7), np.uint8)
    want = np.zeros((2, 256 * 8), np.uint8)
    r, c = np.indices(scales.shape[1:])
    want[:, 512 * (r // 128 * 2 + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scales
    assert_same_bits(jaxq.swizzle_scales(scales), want)
    assert_same_bits(jaxq.unswizzle_scales(want.view(oracle.E4M3), 130, 7), scales.view(oracle.E4M3))
