"""Every kernel at shapes that fill no tile, beside the XLA back end. `make test-memcheck` watches their addresses."""

import functools

import jax
import numpy as np
import pytest

import jaxq
from tests.ops.attention.cache import support as cached
from tests.oracle import F16, F32
from tests.support import assert_product, assert_same_bits, normal, rmsquant_inputs, whole_bytes

pytestmark = pytest.mark.gpu
both_backends = pytest.mark.parametrize("backend", ["triton", "mosaic"])


def results(op, backend, *args, **options):
    """Pairs of the kernel's and XLA's. Each argument is an allocation of its own."""
    both = (jax.jit(functools.partial(op, **options, backend=each))(*args) for each in (backend, "xla"))
    return zip(*(map(np.asarray, jax.tree.leaves(each)) for each in both), strict=True)


def assert_near(pairs, tolerance=2e-3):
    for got, want in pairs:
        assert_product(got, want.astype(np.float64), tolerance)


def weight(shape, name, seed=1):
    return jaxq.quantize(normal(shape, seed=seed), name)


@pytest.mark.parametrize("shape", [(1, 2), (3, 133, 202)], ids=str)
@pytest.mark.parametrize("name", jaxq.format_names())
@both_backends
def test_quantizers(name, shape, backend):
    def all_three(x, backend):
        q = jaxq.quantize(x, name, backend=backend)
        return q, jaxq.dequantize(q, backend=backend), jaxq.fake_quantize(x, name, backend=backend)

    for pair in results(all_three, backend, normal((*shape[:-1], whole_bytes(name, shape[-1])))):
        assert_same_bits(*pair)


@pytest.mark.parametrize(
    "op",
    [
        jaxq.amax,
        jaxq.act_qdq,
        functools.partial(jaxq.fake_quantize, format="nvfp4", tile=(128, 128)),
        lambda x, backend: jaxq.quantize(x, "mxfp4", key=jax.random.key(0), backend=backend),
    ],
    ids=["amax", "act_qdq", "per tile", "stochastic"],
)
@both_backends
def test_other_roundings(op, backend):
    for pair in results(op, backend, normal((131, 416))):
        assert_same_bits(*pair)


@both_backends
def test_swiglu(backend):
    x = normal((37, 416))
    assert_near(results(jaxq.swiglu_qdq, backend, x, -x, x[:, 0].astype(F32), limit=10), 0.1)


@both_backends
@pytest.mark.parametrize("shape", [(1, 320), (533, 2880), (135, 16320)], ids=str)
def test_rmsquant_with_a_permutation_out_of_range(shape, backend):
    x, gain, permutation, *rest = rmsquant_inputs(shape)
    permutation[:3] = shape[1], -1, 2**31 - 1
    codes, norms = results(jaxq.rmsquant, backend, x, gain, permutation, *rest)
    assert np.mean(np.not_equal(*codes)) < 0.01
    np.testing.assert_allclose(*norms, rtol=4e-6)


@both_backends
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 48, 128), (67, 130, 202), (4099, 4100, 390)])
def test_fp8_products(m, n, k, fast_accum, backend):
    operands = weight((m, k), "fp8_row", 0), weight((n, k), "fp8_row"), normal(n)
    assert_near(results(jaxq.linear, backend, *operands, fast_accum=fast_accum, out_dtype=F32))


@both_backends
@pytest.mark.parametrize(("m", "n"), [(1, 1), (29, 1001), (67, 130), (1031, 4228)])
@pytest.mark.parametrize(
    ("act_format", "name"),
    [
        *((None, name) for name in ("fp8_row", "fp8_128x128", "fp8_32x32", "nvfp4", "mxfp6", "int4_1x32")),
        ("fp8_1x128", "fp8_128x128"),
    ],
)
def test_packed_products(act_format, name, m, n, backend):
    x = weight((m, 576), act_format, 0) if act_format else normal((m, 576))
    assert_near(results(jaxq.linear, backend, x, weight((n, 576), name), normal(n), out_dtype=F32))


@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("m", [1, 48, 3000])
def test_fp8_products_whose_last_stage_is_half_full(m, fast_accum):
    operands = weight((m, 576), "fp8_row", 0), weight((1536, 576), "fp8_row")
    assert_near(results(jaxq.linear, "mosaic", *operands, fast_accum=fast_accum, out_dtype=F32))


@pytest.mark.parametrize("act_format", [None, "fp8_row"])
@pytest.mark.parametrize("m", [3, 11, 67])
def test_fused_products(m, act_format):
    def layer(x, gate_up, down, **options):
        return jaxq.linear(jaxq.swiglu_linear(x, gate_up, **options), down, residual=x, **options)

    operands = normal((m, 576)) / 16, weight((384, 576), "nvfp4"), weight((576, 192), "fp8_row")
    assert_near(results(layer, "mosaic", *operands, act_format=act_format), 0.03)


@both_backends
@pytest.mark.parametrize(("m", "n"), [(1, 1), (29, 1001), (67, 132), (1031, 4228)])
def test_rotated_products(m, n, backend):
    operands = jaxq.quantize_rotated(normal((m, 576))), jaxq.quantize_rotated(normal((n, 576), seed=1)), normal(n)
    assert_near(results(jaxq.rotated_linear, backend, *operands, out_dtype=F32))


@both_backends
def test_batched_products(backend):
    assert_near(
        results(jaxq.batched_linear, backend, normal((5, 3, 192)), weight((3, 36, 192), "mxfp4"), out_dtype=F32)
    )


@both_backends
@pytest.mark.parametrize("sizes", [(0, 3, 1), (130, 0, 71), (900, 900, 900)], ids=str)
def test_grouped_products_whose_sizes_may_pass_the_last_row(sizes, backend):
    x, w = normal((min(sum(sizes) + 2, 301), 192)), weight((3, 36, 192), "nvfp4")
    assert_near(results(jaxq.grouped_linear, backend, x, w, np.int32(sizes), normal((3, 36)), out_dtype=F32))


@both_backends
@pytest.mark.parametrize(("tokens", "count"), [(1, 5), (37, 5), (301, 70)])
def test_expert_layers_with_ids_out_of_range(tokens, count, backend):
    gate, down = weight((count, 64, 192), "mxfp4"), weight((count, 192, 64), "mxfp4")
    ids = np.random.default_rng(0).integers(-2, count + 2, (tokens, 3), np.int32)
    layer = jaxq.Experts(gate, gate, down), ids, normal(ids.shape, F32)
    assert_near(results(jaxq.moe, backend, normal((tokens, 192)), *layer), 2e-2)


@both_backends
def test_markov_logits_with_a_token_out_of_range(backend):
    w1, w2, tokens = normal((1001, 48)), normal((1001, 48), seed=1), np.int32([1000, 0, 1001, -1, 7])
    cache = jaxq.markov_cache(w1, w2, np.int32([7]))
    assert_near(results(jaxq.markov_logits, backend, normal((5, 1001), F32), tokens, w1, w2, cache))


@pytest.mark.parametrize(("format", "width"), [("fp8", 256), ("nvfp4", 64), (None, 128)])
def test_a_cache_that_is_filled_to_its_end(format, width):
    """Beside NumPy, since XLA's own scatter can load an index past its last."""
    k, q, counts = normal((3, 5, 1, width)), normal((3, 5, 3, width), seed=1), np.int32([5, 1, 2])
    cache = cached.filled(format, [131, 0, 131], 133, 1, width)
    cache = jax.jit(functools.partial(jaxq.KVCache.append, backend="mosaic"))(cache, k, -k, counts)
    np.testing.assert_array_equal(cache.dequantize(F32)[0][::2, 131:], cached.rounded(k[::2, :2], format))
    options = {"query_seq_lengths": counts, "local_window_size": 99}
    got = jaxq.cached_attention(q, cache, backend="mosaic", **options)
    cached.assert_close(got[1:], cached.attention(q, cache, **options)[1:], 5e-3)  # The first has overflowed.


@pytest.mark.parametrize("recipe", ["fp8", "fp8_delayed", "fp8_row", "fp8_block"])
def test_training(recipe):
    def both_passes(x, w, g, backend):
        options = {"recipe": recipe, "scales": np.zeros(3, F32) if "delayed" in recipe else None, "backend": backend}
        y, saved = jaxq.training.forward(x, w, **options)
        return y, jaxq.training.backward(saved, g, w_dtype=F32, **options)[:2]

    assert_near(results(both_passes, None, *(normal(shape, F16) for shape in ((133, 202), (67, 202), (133, 67)))))


@pytest.mark.parametrize("recipe", [None, "fp8_block", "fp8_row"])
def test_training_experts_with_ids_out_of_range(recipe):
    def both_passes(x, gate, down, ids, weights, backend):
        def layer(x, gate, down, weights):
            return jaxq.training.moe(x, gate, gate, down, ids, weights, recipe=recipe, backend=backend)

        return jax.vjp(layer, x, gate, down, weights)[1](x)

    ids = np.random.default_rng(0).integers(-2, 7, (301, 3), np.int32)
    stacks = normal((5, 64, 192), F32) / 16, normal((5, 192, 64), F32) / 16
    assert_near(results(both_passes, None, normal((301, 192)), *stacks, ids, normal(ids.shape, F32)), 0.1)
