"""Rotated 4-bit rows: the rotation, the codebook, and the product."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from tests import oracle
from tests.oracle import BF16, F16, F32
from tests.support import assert_product, assert_same_bits, every_backend, normal

pytestmark = pytest.mark.unoptimized


def decoded(q):
    return oracle.decode_rotated(q, jaxq.lloyd_max(q.shape[-1]))


def random_codes(shape, seed):
    random = np.random.default_rng(seed)
    codes = random.integers(256, size=(*shape[:-1], shape[-1] // 2), dtype=np.uint8)
    return jaxq.RotatedArray(codes, random.uniform(0.5, 2, shape[:-1]).astype(F32), *jaxq.Rotation.from_seed(shape[-1]))


def test_the_codebook_is_orbitquants():
    codebook = jaxq.lloyd_max(2048)
    centroids = [0.00283643487, 0.00857243128, 0.014508117, 0.0208157115, 0.0277473032, 0.0357350484, 0.0456870496]
    np.testing.assert_allclose(codebook.centroids[8:], [*centroids, 0.0603210554], rtol=2e-7)
    np.testing.assert_allclose(codebook.bounds[[7, 8, 14]], [0, 0.00570443319, 0.0530040525], rtol=2e-7)
    np.testing.assert_allclose(codebook.step, 5.78749653e-4, rtol=2e-7)
    np.testing.assert_array_equal(codebook.levels, -codebook.levels[::-1])
    assert codebook.levels[8:].tolist() == [5, 15, 25, 36, 48, 62, 79, 104]


@pytest.mark.parametrize("width", [2, 3, 10, 64, 320])
def test_each_centroid_is_the_mean_of_its_cell(width):
    codebook, points = jaxq.lloyd_max(width), np.random.default_rng(0).standard_normal((2**20 // width, width))
    coordinates = (points / np.linalg.norm(points, axis=1, keepdims=True)).ravel()
    cells = np.searchsorted(codebook.bounds, coordinates)
    means = np.bincount(cells, coordinates) / np.bincount(cells)
    np.testing.assert_allclose(means, codebook.centroids, atol=0.01 / width**0.5)


def test_what_stored_codes_depend_on_stays_the_same():
    assert [each.tolist() for each in jaxq.Rotation.from_seed(8, seed=7)] == [
        [2, 5, 0, 6, 3, 1, 4, 7],
        [-1, 1, -1, 1, 1, -1, 1, 1],
    ]
    for width, top, step in ((64, 122, 0.0027153948), (256, 104, 0.0016280743), (16384, 104, 0.00020471653)):
        assert (jaxq.lloyd_max(width).levels[-1], jaxq.lloyd_max(width).step) == (top, pytest.approx(step, rel=2e-7))


@every_backend
@pytest.mark.parametrize(("width", "dtype"), [(2048, BF16), (2880, F32), (1536, F16)])
@pytest.mark.slow
@pytest.mark.unoptimized(old_emitters=False)
def test_gaussian_rows_come_back_with_the_codebooks_error(width, dtype, backend):
    w = normal((2**18 // width, width), dtype)
    q = jaxq.quantize_rotated(w, jaxq.Rotation.from_seed(width, seed=3), backend=backend)
    codes, norms = oracle.rmsquant(w, None, *map(np.asarray, q.rotation), jaxq.lloyd_max(width).bounds)
    assert np.mean(np.asarray(q.codes) != codes) < 0.001
    np.testing.assert_allclose(q.norms, norms, rtol=2e-6)
    assert_product(jaxq.dequantize_rotated(q, F32), decoded(q), 1e-6)
    assert np.square(decoded(q) - w.astype(F32)).sum() / np.square(norms).sum() == pytest.approx(0.0095, abs=2e-4)


def test_decoding_saturates_and_keeps_spoiled_rows():
    w = np.full((3, 64), 65000, F16)
    w[1], w[2, 0] = -w[1], np.inf
    got = np.asarray(jaxq.dequantize_rotated(jaxq.quantize_rotated(w), F16))
    assert (got[0].max(), got[1].min()) == (65504, -65504)
    assert np.isnan(got[2]).all()


def test_shard_splits_rows_and_not_the_rotation():
    mesh, x, q = jax.make_mesh((jax.device_count(),), ("model",)), normal((4, 64)), random_codes((8, 64), 0)
    placed = jaxq.shard(q, jax.NamedSharding(mesh, jax.P("model")))
    assert [part.sharding.spec for part in placed] == [jax.P("model"), jax.P("model"), jax.P(), jax.P()]
    assert_same_bits(jaxq.rotated_linear(x, placed), jaxq.rotated_linear(x, q))
    with pytest.raises(ValueError, match="split only its rows"):
        jaxq.shard(q, jax.NamedSharding(mesh, jax.P(None, "model")))


def test_the_rotation_spreads_outliers():
    w = normal((64, 2048), F32)
    w[:, ::300] *= 30
    assert np.square(decoded(jaxq.quantize_rotated(w)) - w).sum() / np.square(w).sum() < 0.01


@every_backend
@pytest.mark.parametrize(
    ("leading", "n", "k", "dtype"),
    [
        ((), 40, 64, F32),
        ((2, 35), 130, 576, BF16),
        *(
            pytest.param((m,), n, k, dtype, marks=pytest.mark.gpu)
            for m, n, k, dtype in (
                (1, 14336, 4096, BF16),
                (7, 1001, 2880, F32),
                (16, 28672, 1024, F16),
                (29, 4100, 1088, F32),
                (200, 1030, 4096, F32),
                (300, 8, 192, F16),
                (1537, 4226, 2112, F32),
                (4096, 4096, 512, BF16),
            )
        ),
    ],
    ids=str,
)
def test_the_product_is_that_of_the_decoded_operands(leading, n, k, dtype, backend):
    x, w, bias = random_codes((*leading, k), 0), random_codes((n, k), 1), 0.01 * normal(n, F32)
    got = jaxq.rotated_linear(x, w, bias, out_dtype=dtype, backend=backend)
    assert got.dtype == dtype
    assert_product(got, decoded(x) @ decoded(w).T + bias, 3e-7)


@pytest.mark.parametrize("backend", ["xla", "triton"])
def test_any_even_width(backend):
    x, w = random_codes((3, 70), 0), random_codes((5, 70), 1)
    assert_product(jaxq.rotated_linear(x, w, backend=backend), decoded(x) @ decoded(w).T, 3e-7)


@every_backend
@pytest.mark.slow
def test_the_fused_layer_is_its_two_steps(backend):
    x, gain, w = normal((5, 320)), normal(320, seed=1), normal((24, 320), seed=2)
    x[1], x[2, 3] = 0, np.inf
    q = jaxq.quantize_rotated(w, jaxq.Rotation.from_seed(320, seed=5))
    got = jaxq.rotated_linear(x, q, norm_weight=gain, rms_eps=0.5, backend=backend)
    coded = jaxq.quantize_rotated(x, q.rotation, norm_weight=gain, rms_eps=0.5, backend=backend)
    assert_same_bits(got, jaxq.rotated_linear(coded, q, backend=backend))
    got, x = np.asarray(got).astype(F32), x.astype(F32)[[0, 3, 4]]
    want = (x / np.sqrt(np.mean(x * x, 1, keepdims=True) + 0.5) * gain.astype(F32)) @ w.astype(F32).T
    assert np.square(got[[0, 3, 4]] - want).sum() / np.square(want).sum() < 0.03
    assert not got[1].any()
    assert np.isnan(got[2]).all()


def test_gradients_pass_straight_through():
    x, gain, bias = normal((3, 64), F32), normal(64, F32, seed=1), normal(8, F32)
    q, cotangent = jaxq.quantize_rotated(normal((8, 64))), normal((3, 8), F32, seed=2)

    def unrounded(x, gain, bias):
        normed = x / jnp.sqrt(jnp.mean(x * x, 1, keepdims=True) + 1e-6) * gain[None]
        return jnp.matmul(normed, decoded(q).astype(F32).T, precision="highest") + bias[None]

    def rounded(x, gain, bias):
        return jaxq.rotated_linear(x, q, bias, norm_weight=gain)

    got, want = (jax.vjp(each, x, gain, bias)[1](cotangent) for each in (rounded, unrounded))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), got, want)


def test_a_saved_array_and_rotation_come_back(tmp_path):
    q = jaxq.quantize_rotated(normal((8, 64)), jaxq.Rotation.from_seed(64, seed=9))
    for name, saved in (("array", q), ("rotation", q.rotation)):
        jaxq.save(saved._asdict(), tmp_path / name)
        jax.tree.map(assert_same_bits, type(saved)(**jaxq.load(tmp_path / name)), saved)


def test_rotations_that_differ_never_give_numbers():
    x, w = (jaxq.quantize_rotated(normal((4, 64)), jaxq.Rotation.from_seed(64, seed)) for seed in (0, 1))
    with pytest.raises(ValueError, match="different rotations"):
        jaxq.rotated_linear(x, w)
    assert jnp.isnan(jax.jit(jaxq.rotated_linear)(x, w)).all()


@every_backend
def test_empty(backend):
    q = jaxq.quantize_rotated(normal((8, 256)))
    assert jaxq.rotated_linear(normal((0, 3, 256)), q, backend=backend).shape == (0, 3, 8)
    assert jaxq.dequantize_rotated(jaxq.quantize_rotated(normal((0, 256)))).shape == (0, 256)


X, (PERMUTATION, SIGNS), Q = normal((4, 64)), jaxq.Rotation.from_seed(64), random_codes((8, 64), 0)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "width is 63", lambda: jaxq.Rotation.from_seed(63)),
        (ValueError, "seed is -1", lambda: jaxq.Rotation.from_seed(64, -1)),
        (ValueError, "width is 1", lambda: jaxq.lloyd_max(1)),
        (TypeError, "rotation is a int", lambda: jaxq.quantize_rotated(X, 3)),
        (ValueError, "permutation has shape", lambda: jaxq.quantize_rotated(X, jaxq.Rotation.from_seed(32))),
        (ValueError, "permutation lacks 0", lambda: jaxq.quantize_rotated(X, jaxq.Rotation(PERMUTATION + 1, SIGNS))),
        (ValueError, "signs holds 0", lambda: jaxq.quantize_rotated(X, jaxq.Rotation(PERMUTATION, 0 * SIGNS))),
        (ValueError, "q.norms has shape", lambda: jaxq.dequantize_rotated(Q._replace(norms=Q.norms[:4]))),
        (TypeError, "pass a RotatedArray", lambda: jaxq.rotated_linear(X, X)),
        (ValueError, "K = 32", lambda: jaxq.rotated_linear(X[:, :32], Q)),
        (TypeError, "already quantized", lambda: jaxq.rotated_linear(Q, Q, norm_weight=X[0])),
        (ValueError, "split K", lambda: jaxq.rotated_linear(*[random_codes((1, 2**17 + 2), 0)] * 2)),
    ],
)
def test_bad_call(error, message, call):
    with pytest.raises(error, match=message):
        call()
