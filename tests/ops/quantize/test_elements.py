"""FP6, INT4, and elements that a user defines."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.oracle import BF16, F16, F32
from tests.support import assert_product, assert_same_bits, assert_same_parts, normal

pytestmark = pytest.mark.unoptimized


def mx(element):
    return jaxq.Format("own", element, (1, 32), jnp.float8_e8m0fnu, "floor")


def values_of(exponent_bits, fraction_bits):
    """From the definition, in the order of their codes."""
    exponents, fractions = np.divmod(np.arange(2 ** (exponent_bits + fraction_bits)), 2**fraction_bits)
    significands = (exponents > 0) + fractions / 2**fraction_bits
    return F32(significands * 2.0 ** (np.maximum(exponents, 1) - (2 ** (exponent_bits - 1) - 1)))


@pytest.mark.parametrize(
    ("name", "bits"),
    [("mxfp6", 6.25), ("mxfp6_e3m2", 6.25), ("nvfp4_16x16", 4.035), ("int4_1x32", 4.5), ("int4_1x128", 4.125)],
)
def test_codes_and_sizes(name, bits):
    x = normal((32, 256))
    q, want = jaxq.quantize(x, name), oracle.quantize(x, name)
    assert_same_parts(q, want)
    assert_same_bits(jaxq.dequantize(q), want.values(BF16))
    assert 8 * q.nbytes / x.size == pytest.approx(bits, abs=0.001)


@pytest.mark.parametrize(("exponent_bits", "fraction_bits", "size"), [(3, 0, 16), (1, 3, 24), (2, 5, 32), (6, 1, 32)])
def test_a_small_float_rounds_to_its_nearest_value(exponent_bits, fraction_bits, size):
    values, format = values_of(exponent_bits, fraction_bits), mx(jaxq.SmallFloat(exponent_bits, fraction_bits))
    middles = (values[:-1] + values[1:]) / 2
    x = np.full((len(middles), 32), values[-1], F32)  # Which holds the scale at 1.
    x[:, :4] = np.stack([values[:-1], np.nextafter(middles, 0), -np.nextafter(middles, F32(np.inf)), middles], 1)
    q = jaxq.quantize(x, format)
    got = np.asarray(jaxq.dequantize(q))
    assert q.codes.shape == (len(x), size)
    assert_same_bits(got[:, :3], np.stack([values[:-1], values[:-1], -values[1:]], 1))
    if fraction_bits:
        assert_same_bits(got[:, 3], values[(np.arange(len(x)) + 1) // 2 * 2])
    assert_product(jaxq.linear(x[:2], q), got.astype(np.float64).dot(x[:2].T).T, 1e-5)


def test_a_small_float_under_one_scale_for_each_row():
    x, format = normal((4, 33), F32), jaxq.Format("e3m4_row", jaxq.SmallFloat(3, 4), (1, None), F32, "amax")
    values, q = values_of(3, 4), jaxq.quantize(x, format)
    scales = np.abs(x).max(1, keepdims=True) / values[-1]
    want = np.sign(x) * values[np.abs(np.abs(x / scales)[..., None] - values).argmin(-1)] * scales
    assert_same_bits(jaxq.dequantize(q), want)
    assert_product(jaxq.linear(x, q), x.astype(np.float64) @ want.T, 1e-5)


@pytest.mark.parametrize(("name", "top", "value"), [("int4_1x32", 7.03, 7.03), ("mxfp6", 7.5, 2.1)])
def test_stochastic_rounding_is_unbiased(name, top, value):
    x = np.full((2048, 32), value, F32)
    x[:, 0] = top
    assert jaxq.fake_quantize(x, name, key=jax.random.key(0))[:, 1:].mean() == pytest.approx(value, abs=0.003)


def test_f16_scales_stay_in_range():
    format = dataclasses.replace(jaxq.get_format("int4_1x32"), scale_dtype=F16)
    got = jaxq.fake_quantize(F32([[0, 0], [2.0**-13, 0], [3e38, -3e38]]), format)
    assert got.tolist() == [[0, 0], [2.0**-13, 0], [7 * 65504, -8 * 65504]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxq.SmallFloat(4, 4), "7 at most"),
        (lambda: jaxq.SmallFloat(0, 3), "1 to 6 exponent bits"),
        (lambda: jaxq.concatenate([jaxq.quantize(normal((32, 256)), "nvfp4_16x16")] * 2), "join the matrices"),
        (lambda: jaxq.quantize(normal(34), "mxfp6"), "a multiple of 4"),
        (lambda: jaxq.QArray.from_parts(np.zeros(4, np.uint8), np.zeros(1, np.uint8), "mxfp6"), "runs of 3 bytes"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call()
