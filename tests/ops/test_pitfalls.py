"""Ways in which low-precision software is known to go wrong, each with its answer worked out."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.oracle import BF16, E4M3, F32
from tests.support import KERNEL_BACKENDS, assert_same_bits, assert_same_parts, normal, swept_formats


@swept_formats()
@pytest.mark.slow
def test_zero_blocks_stay_zero(name, backend):
    for other in (1.0, 1e-36, [1e-36, 0] * 64, 0.0):
        x = np.zeros((2, 128), F32)
        x[1] = other
        q = jaxq.quantize(x, name, backend=backend)
        values = np.asarray(jaxq.dequantize(q, backend=backend))
        assert np.isfinite(np.asarray(q.scales).astype(F32)).all()
        assert_same_bits(values[0], x[0])
        np.testing.assert_allclose(values[1], other, rtol=0.2)


@pytest.mark.unoptimized
@swept_formats()
def test_zero_blocks_have_finite_gradients(name):
    x = np.repeat(F32([[0], [1]]), 128, 1)
    gradient = jax.jit(jax.grad(lambda x: (jaxq.fake_quantize(x, name) ** 2).sum()))(x)
    assert_same_bits(gradient, 2 * oracle.quantize(x, name).values(F32))


@pytest.mark.parametrize(
    ("name", "x", "want"),
    [
        ("fp8", [448, 464, 465, 1e4, -1e4], [448, 448, 448, 448, -448]),
        ("fp8_e5m2", [61440], [57344]),
        ("fp8", [1.07], [1.125]),
    ],
)
def test_casts_saturate_and_survive_jit(name, x, want, backend):
    rounded = jax.jit(lambda x: jaxq.fake_quantize(x, name, scale=1.0, backend=backend))(F32(x))
    assert rounded.tolist() == want


def test_rounding_to_bf16_survives_jit(backend):
    q = jaxq.QArray.from_parts(np.ones(1, E4M3), 1.07, "fp8")
    assert jax.jit(lambda q: jaxq.dequantize(q, BF16, backend=backend).astype(F32))(q).tolist() == [1.0703125]
    square = jax.jit(lambda a: jaxq.quantize(a * a, "fp8_1x128", backend=backend))(np.full((1, 128), 1.0078125, BF16))
    assert square.scales.item() == F32(1.015625) / F32(448)  # Unrounded, the square is 1.015686.


@pytest.mark.parametrize(("rule", "byte", "value"), [("floor", 127, 448), ("rceil", 128, 512)])
def test_e8m0_scales_follow_the_rule_and_not_the_cast(rule, byte, value, backend):
    q = jaxq.quantize(F32([500]), dataclasses.replace(jaxq.get_format("mxfp8"), rule=rule), backend=backend)
    assert (q.scales.view(jnp.uint8).item(), jaxq.dequantize(q, backend=backend).item()) == (byte, value)


def test_the_smallest_e8m0_scale_is_not_zero(backend):
    q = jaxq.QArray.from_parts(np.array([448, 0], E4M3), np.zeros(1, np.uint8), "mxfp8")
    assert jaxq.dequantize(q, F32, backend=backend).tolist() == [448 * 2.0**-127, 0]
    zeros = jaxq.quantize(np.zeros((2, 128), F32), "mxfp8", backend=backend)
    assert_same_bits(zeros.scales.view(jnp.uint8), np.zeros((2, 4), np.uint8))
    assert_same_bits(zeros.codes, np.zeros((2, 128), E4M3))


@swept_formats("fp8", "fp8_128x128", "mxfp4", "nvfp4")
def test_a_non_finite_value_spoils_its_own_block_only(name, backend):
    shape = (256, 256) if name == "fp8_128x128" else (64, 256)
    height, width = oracle.FORMATS[name][1]
    x = np.ones(shape, F32)
    want = np.array(jaxq.fake_quantize(x, name, backend=backend))
    want[:height, :width] = np.nan
    for poison in (np.nan, np.inf, -np.inf):
        x[0, 5] = poison
        np.testing.assert_array_equal(jaxq.fake_quantize(x, name, backend=backend), want)


def test_a_traced_scale_that_is_not_positive_gives_nan(backend):
    for scale in (0, -1, np.inf):
        assert np.isnan(jaxq.fake_quantize(np.ones(4, F32), "fp8", scale=jnp.float32(scale), backend=backend)).all()


def test_e2m1_ties_go_to_even(backend):
    x, want = F32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]), F32([0, 1, 1, 2, 2, 4, 4, 6])
    assert_same_bits(jaxq.fake_quantize(np.stack([x, -x]), "mxfp4", backend=backend), np.stack([want, -want]))
    assert jaxq.quantize(F32([0.5, 1, 6, 0]), "mxfp4", backend=backend).codes[0] == 0x21
    stored = jaxq.QArray.from_parts(np.uint8([0x21] * 16), np.uint8([127]), "mxfp4")
    assert jaxq.dequantize(stored, F32, backend=backend).tolist() == [0.5, 1] * 16


def test_a_fused_producer_quantizes_like_a_stored_one(backend):
    a, b = normal((64, 256), seed=1), normal((64, 256), seed=2)
    q = jax.jit(lambda a, b: jaxq.quantize(a * b, "fp8_1x128", backend=backend))(a, b)
    assert_same_parts(q, oracle.quantize(a * b, "fp8_1x128"))


def test_a_fused_consumer_sees_the_rounded_result(backend):
    x = normal((64, 256))
    widened = jax.jit(lambda x: jaxq.fake_quantize(x, "fp8_row", backend=backend).astype(F32))(x)
    assert_same_bits(widened, oracle.quantize(x, "fp8_row").values(BF16).astype(F32))


def test_quotients_are_exact(backend):
    q = jaxq.quantize(F32([[84, 57], [2.0**127, 2.0**126]]), "fp8_row", backend=backend)
    assert q.scales[0, 0] == 0.1875
    assert np.asarray(q.codes).astype(F32).tolist() == [[448, 320], [448, 224]]


def test_a_power_of_two_scale_is_hit_exactly(backend):
    exponents = np.arange(-127, 120)
    q = jaxq.quantize(np.ldexp(F32(448), exponents)[:, None], "mxfp8", backend=backend)
    np.testing.assert_array_equal(q.scales.view(jnp.uint8)[:, 0], exponents + 127)


def test_an_edge_block_sees_only_its_own_values(backend):
    assert_same_bits(jaxq.quantize(np.ones(130, F32), "fp8_1x128", backend=backend).scales, np.ones(2, F32) / F32(448))


@pytest.mark.parametrize("padding", [np.nan, 1e30])
def test_padding_rows_leave_real_rows_alone(padding, backend):
    x, w = normal((4, 64)), jaxq.quantize(normal((16, 64), seed=1), "fp8_row")
    want = jaxq.linear(x[:3], w, act_format="fp8_row", backend=backend)
    x[3] = padding
    assert_same_bits(jaxq.linear(x, w, act_format="fp8_row", backend=backend)[:3], want)


def four_blocks():
    return jaxq.QArray.from_parts(np.ones((256, 256), E4M3), F32([[1, 2], [3, 4]]), "fp8_128x128")


MOVES = {
    "transpose": lambda a: a.T,
    "swap": lambda a: np.concatenate(np.split(a, 2)[::-1]),
    "slice": lambda a: np.split(a, 2, 1)[1],
    "concatenate": lambda a: np.concatenate([a, a.T]),
}


@pytest.mark.unoptimized
@pytest.mark.parametrize("move", MOVES)
def test_moving_whole_blocks_commutes_with_dequantize(move):
    moved = jax.tree.map(lambda leaf: jnp.asarray(MOVES[move](np.asarray(leaf))), four_blocks())
    assert_same_bits(jaxq.dequantize(moved, F32), MOVES[move](np.kron(F32([[1, 2], [3, 4]]), np.ones((128, 128), F32))))


def test_parts_that_no_longer_fit_are_refused():
    q = four_blocks()
    with pytest.raises(ValueError, match="scales have shape"):
        jaxq.dequantize(jax.tree.map(lambda leaf: leaf[:100], q))
    with pytest.raises(ValueError, match="scales have shape"):
        jaxq.dequantize(jax.tree.map(jnp.transpose, jaxq.quantize(np.ones((128, 128), F32), "mxfp8")))


@pytest.mark.gpu
@pytest.mark.large
def test_offsets_do_not_wrap_in_arrays_of_5_and_3_gib():
    for rows, backend in itertools.product((5 * 2**16, 3 * 2**16), KERNEL_BACKENDS):
        q, total, products = last_row_through_kernels(rows, backend)
        assert np.asarray(q).astype(F32).tolist() == [384] * 2**14
        assert total == 3 * 2**14
        assert all(y[0, -1] == y.sum() == 384 * 2**14 for y in products)


@functools.partial(jax.jit, static_argnums=(0, 1))
def last_row_through_kernels(rows, backend):
    q = jaxq.quantize(jnp.zeros((rows, 2**14), BF16).at[-1].set(3), "mxfp8", backend=backend)
    x, w = (jaxq.QArray.from_parts(codes, 1.0, "fp8") for codes in (jnp.ones((1, 2**14), E4M3), q.codes))
    products = [jaxq.linear(x, w, out_dtype=F32, backend=backend)]
    products.append(jaxq.linear(jnp.full((1, 2**14), 128, BF16), q, out_dtype=F32))
    return q.codes[-1], jaxq.dequantize(q, backend=backend).sum(dtype=F32), products
