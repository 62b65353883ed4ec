"""Mosaic's memory-bound kernels, with their threads interpreted on a CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq.gpu.mosaic import simt
from jaxq.gpu.mosaic.simt import REGISTER, Layout, Window
from jaxq.ops.experts import reference as experts
from jaxq.ops.matmul import reference as matmul
from jaxq.ops.quantize import reference as quantizers
from jaxq.runtime.dispatch import target_for
from tests import oracle
from tests.oracle import BF16, F16, F32
from tests.support import assert_product, assert_same_bits, assert_same_parts, normal

pytestmark = pytest.mark.unoptimized

LAYOUTS = {
    "strided": Layout.strided((16, 32), 256, 2),
    "mixed": Layout(((6, REGISTER, 0, 7), (2, 5, REGISTER, 4, REGISTER))),
}


def as_a_kernel(function, layout, x):
    def kernel(cta, _program, x_gmem, outs):
        for ref, tile in zip(outs, simt.apply(cta, function, simt.load(cta, Window(x_gmem), layout)), strict=True):
            simt.store(Window(ref), tile)

    outputs, device = jax.eval_shape(function, x), target_for("test", None).device
    return jax.jit(lambda x: simt.launch(kernel, x, outputs, name="test", programs=1, device=device, threads=256))(x)


def beside_the_reference(step, *args, **options):
    run = functools.partial(target_for("test", "mosaic").run, step, **options)
    return jax.jit(run)(*args), jax.jit(functools.partial(step, **options))(*args)


@pytest.mark.parametrize("name", LAYOUTS)
def test_values_keep_their_places_in_any_layout(name):
    def function(x, numpy=jnp):
        halves = numpy.unstack(x.reshape(16, 2, 16), axis=1)
        return (
            x.T - x.max(1)[None],
            x.reshape(4, 4, 8, 4).sum((1, 3), np.int32),
            numpy.stack([halves[0] + halves[1].T, halves[0]], axis=1).reshape(16, 32),
            numpy.cumsum(x.sum(0, np.int32), dtype=np.int32),
            (x[:, :, None] > x.max(0)[None, None]).sum(2, np.int32).astype(np.uint8),
        )

    x = np.random.default_rng(0).integers(-999, 999, (16, 32), np.int32)
    for got, want in zip(as_a_kernel(function, LAYOUTS[name], x), function(x, np), strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize(
    ("name", "shape"), [("mxfp4", (3, 202)), pytest.param("fp8_128x128", (2, 133, 200), marks=pytest.mark.slow)]
)
def test_quantizers(name, shape):
    x = normal(shape, F16)
    q, want = jaxq.quantize(x, name, backend="mosaic"), oracle.quantize(x, name)
    assert_same_parts(q, want)
    assert_same_bits(jaxq.dequantize(q, backend="mosaic"), want.values(F16))


@pytest.mark.slow
def test_the_training_casts():
    x, formats = normal((133, 200)), (jaxq.get_format("fp8_1x128"),) * 2
    casts = beside_the_reference(quantizers.cast, x, (None, None), formats=formats, measures=True)
    jax.tree.map(assert_same_bits, *casts)
    jax.tree.map(assert_same_bits, *beside_the_reference(quantizers.maxima, x, np.zeros((1, 1), F32)))


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "count"), [(11, 5), (200, 70)])
def test_an_expert_layers_steps(tokens, count):
    x, weights = normal((tokens, 1100)), normal((tokens, 3), F32)
    ids = np.random.default_rng(0).integers(-1, count + 1, (tokens, 3), np.int32)
    got, want = beside_the_reference(experts.sort_slots, x, ids, weights, experts=count, format=None)
    jax.tree.map(assert_same_bits, got[2:], want[2:])
    placed = (want.positions >= 0).sum()
    jax.tree.map(lambda *both: assert_same_bits(*(each[:placed] for each in both)), got[:2], want[:2])
    got, want = beside_the_reference(experts.combine, want.rows[0], want.positions, None, weights, x, dtype=F32)
    assert_product(got, np.asarray(want, np.float64), 1e-6)


@pytest.mark.slow
def test_markov_logits_with_a_cache():
    w1, w2, tokens = normal((70, 48)), normal((70, 48), seed=1), np.int32([69, 0, 70, -1, 7])
    base, cache = normal((5, 70), F32), jaxq.MarkovCache(np.int32(np.arange(70) == 7) - 1, np.ones((1, 70), F32))
    want = base + np.float64(
        [*(w1[[69, 0]].astype(F32) @ w2.T.astype(F32)), *np.float32([[0], [0], [1]]).repeat(70, 1)]
    )
    got = jax.jit(functools.partial(jaxq.markov_logits, backend="mosaic"))(base, tokens, w1, w2, cache)
    assert_product(got, want, 1e-5)


def test_spare_rows_are_cleared():
    assert_same_bits(*beside_the_reference(matmul.clear_rows, normal((70, 1030), BF16), np.int32(3)))
