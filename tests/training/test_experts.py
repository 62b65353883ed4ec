"""Trainable experts, against float64 products of the oracle's rounding of each expert's own rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq import training
from jaxq.ops.matmul.ragged import reference
from jaxq.runtime.dispatch import target_for
from tests import oracle
from tests.oracle import BF16, F32
from tests.support import assert_product, assert_same_bits, exact_product, normal

pytestmark = pytest.mark.unoptimized

SIZES = np.int32([130, 0, 7])
# The formats of x, w, g, and x's transpose.
FORMATS = {
    None: (None,) * 4,
    "fp8_block": ("fp8_1x128", "fp8_128x128", "fp8_1x128", "fp8_128x128"),
    "fp8_row": ("fp8_row",) * 4,
    "mxfp4": ("mxfp4", "mxfp4", None, None),
    "mxfp8": ("mxfp8", "mxfp8", None, None),
}


def rounded(values, name):
    return values.astype(BF16) if name is None else oracle.quantize(np.ascontiguousarray(values), name).exact


def both_passes(function, g, *args):
    y, pull_back = jax.vjp(function, *args)
    return y, *pull_back(jnp.asarray(g))


@pytest.mark.parametrize(
    ("recipe", "backend"),
    [
        ("fp8_block", "xla"),
        *(pytest.param(recipe, "xla", marks=pytest.mark.slow) for recipe in (None, "fp8_row", "mxfp4")),
        pytest.param(None, "mosaic", marks=pytest.mark.slow),
        pytest.param("fp8_row", "triton", marks=pytest.mark.gpu),
        *(pytest.param(recipe, None, marks=pytest.mark.gpu) for recipe in FORMATS),
    ],
)
def test_the_three_products(recipe, backend):
    for_x, for_w, for_g, for_saved = FORMATS[recipe]
    loudness = F32([1] * 130 + [1000] * 7 + [np.nan] * 3)[:, None]  # A scale that spanned two experts would show.
    x, g = ((normal((140, width), F32, width) * loudness).astype(BF16) for width in (192, 320))
    w, bias = normal((3, 320, 192), F32, 1), normal((3, 320), F32, 2)
    layer = functools.partial(training.grouped_linear, recipe=recipe, backend=backend)
    y, dx, dw, dbias = jax.jit(functools.partial(both_passes, lambda x, w, b: layer(x, w, SIZES, b)))(g, x, w, bias)
    tolerance = 1e-5 if backend == "xla" else 1e-3
    for expert, own in ((0, slice(0, 130)), (2, slice(130, 137))):
        own_x, own_w = rounded(x[own], for_x), rounded(w[expert], for_w)
        assert_product(y[own], exact_product(own_x, own_w, bias[expert]), tolerance)
        w_t, x_t = (rounded(w[expert].T, for_w), rounded(x[own].T, for_saved)) if for_g else (own_w.T, own_x.T)
        assert_product(dx[own], exact_product(rounded(g[own], for_g), w_t), tolerance)
        assert_product(dw[expert], exact_product(rounded(g[own].T, for_g), x_t), tolerance)
        assert_product(dbias[expert], g[own].astype(np.float64).sum(0), 1e-5)
    assert not any(np.any(F32(each)) for each in (y[137:], dx[137:], dw[1], dbias[1]))


def every_expert(x, stacks, biases, weights, ids, variant):
    """Each token through all experts, in f32."""
    limit, slope, offset = {"gpt_oss": (7, 1.702, 1), "deepseek_v41": (10, 1, 0)}[variant]
    shares = (weights[..., None] * F32(ids[..., None] == np.arange(4)[None, None])).sum(1)[..., None]
    product = functools.partial(jnp.einsum, precision="highest")
    gate, up = (product("th,eih->tei", x, w) + b[None] for w, b in zip(stacks[:2], biases, strict=False))
    gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
    hidden = gate * jax.nn.sigmoid(slope * gate) * (up + offset)
    if variant == "gpt_oss":
        return ((product("tei,ehi->teh", hidden, stacks[2]) + biases[2][None]) * shares).sum(1)
    is_chosen = (ids[..., None] == np.arange(4)[None, None]).any(1).astype(F32)
    return product("tei,ehi->th", hidden * shares, stacks[2]) + product("te,eh->th", is_chosen, biases[2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "variant", "error"),
    [
        (None, "gpt_oss", 0.01),
        ("fp8_block", "deepseek_v41", 0.08),
        pytest.param("fp8_row", "gpt_oss", 0.08, marks=pytest.mark.gpu),
        pytest.param("nvfp4", "gpt_oss", 0.3, marks=pytest.mark.gpu),
    ],
)
def test_every_gradient_of_a_layer(recipe, variant, error):
    x, g, weights = normal((50, 64), F32), normal((50, 64), F32, 1), np.abs(normal((50, 2), F32, 2))
    stacks, biases = list(normal((3, 4, 64, 64), F32, 3) / 8), list(normal((3, 4, 64), F32, 4))
    ids = np.int32([[0, 3], [2, -1], [3, 2]] * 17)[:50]

    def layer(x, stacks, biases, weights):
        return training.moe(x, *stacks, ids, weights, variant=variant, recipe=recipe, biases=biases)

    passes = jax.jit(functools.partial(both_passes, layer))
    got = passes(g, x, stacks, biases, weights)
    peer = functools.partial(every_expert, ids=ids, variant=variant)
    want = jax.jit(functools.partial(both_passes, lambda *args: peer(*args[:3], weights=args[3])))(
        g, x, stacks, biases, weights
    )
    for ours, theirs in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert np.linalg.norm(np.ravel(ours - theirs)) < error * np.linalg.norm(np.ravel(theirs))
    weights[ids < 0] = np.nan
    jax.tree.map(assert_same_bits, passes(g, x, stacks, biases, weights), got)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "recipe", "tolerance"),
    [(1500, 576, 320, "fp8_block", 0.03), (1500, 576, 320, "fp8_row", 0.03), (77, 100, 36, None, 0.01)],
)
def test_a_layer_on_kernels_is_the_references(tokens, hidden, width, recipe, tolerance):
    """With experts of many blocks and of none, and tokens that have no expert and hold NaN."""
    ids = np.random.default_rng(0).choice(np.int32([-1, 0, 0, 0, 0, 1, 3, 4]), (tokens, 3))
    ids[::9] = -1
    x, g = (np.where(ids.max(1, keepdims=True) < 0, np.nan, normal((tokens, hidden), F32, seed)) for seed in (0, 1))
    shapes = (5, width, hidden), (5, width, hidden), (5, hidden, width)
    stacks = [(normal(shape, F32, seed) / 16).astype(BF16) for seed, shape in enumerate(shapes)]
    biases, weights = [normal(shape[:2], F32) for shape in shapes], np.abs(normal(ids.shape, F32))

    @functools.partial(jax.jit, static_argnums=0)
    def passes(backend, *arrays):
        def layer(x, stacks, biases, weights):
            return training.moe(x, *stacks, ids, weights, recipe=recipe, biases=biases, backend=backend)

        return jax.tree.leaves(both_passes(layer, *arrays))

    arrays = g.astype(BF16), x.astype(BF16), stacks, biases, weights
    got, again, want = (passes(backend, *arrays) for backend in ("mosaic", "mosaic", "xla"))
    for ours, repeated, theirs in zip(got, again, want, strict=True):
        assert_same_bits(repeated, ours)
        assert np.linalg.norm(np.ravel(F32(ours) - F32(theirs))) < tolerance * np.linalg.norm(np.ravel(F32(theirs)))
    assert not any(F32(each[2]).any() for each in got[2:8])


@pytest.mark.parametrize("recipe", [None, "fp8_block", "fp8_row", "nvfp4"])
def test_only_rounded_operands_are_kept(recipe):
    """And the results of gate and up, which the activation's gradient needs."""
    x, w, slots = (jax.ShapeDtypeStruct(shape, BF16) for shape in ((512, 256), (2, 256, 256), (512, 2)))

    def pull_back(x, w, weights):
        return jax.vjp(lambda x, w: training.moe(x, w, w, w, weights.astype(int), weights, recipe=recipe), x, w)[1]

    kept = [each.dtype for each in jax.tree.leaves(jax.eval_shape(pull_back, x, w, slots)) if each.size >= w.size // 2]
    assert [each for each in kept if each.itemsize > 1] == [BF16] * (2 if recipe else 7)


@pytest.mark.parametrize("shape", [(0, 2), (3, 0)])
def test_no_slots(shape):
    x, w, ids = np.ones((shape[0], 8), F32), np.ones((2, 8, 8), F32), np.zeros(shape, np.int32)
    options = {"recipe": None, "backend": "xla"}
    results = jax.jit(functools.partial(both_passes, lambda x, w: training.moe(x, w, w, w, ids, F32(ids), **options)))
    assert [(each.shape, each.any()) for each in results(x, x, w)] == [(each.shape, False) for each in (x, x, w)]


def test_a_second_derivative_is_refused():
    gradient = jax.grad(lambda x: (training.grouped_linear(x, np.ones((1, 8, 32), F32), np.int32([4])) ** 2).sum())
    with pytest.raises(TypeError, match="no second derivative"):
        jax.eval_shape(jax.grad(lambda x: gradient(x).sum()), normal((4, 32), F32))


@pytest.mark.slow
def test_the_kernel_that_gathers_and_casts():
    """Interpreted on a CPU. Its codes are the oracle's, both ways."""
    x, index = normal((20, 256)), np.random.default_rng(0).integers(-1, 20, (2, 128, 1), np.int32)
    options = {"step": reference.unchanged, "forms": ((jaxq.get_format("fp8_1x128"),) * 2,)}
    kernel = jax.jit(functools.partial(target_for("prepare", "mosaic", x).run, reference.prepare, **options))
    (sides,), block = kernel([x], index, np.int32([1])).matrices, np.where(index[0] < 0, 0, F32(x)[index[0, :, 0]])
    for (codes, scales), values in zip(sides, (block, block.T), strict=True):
        want = oracle.quantize(np.ascontiguousarray(values), "fp8_1x128")
        assert_same_bits(codes[0], want.codes)
        assert_same_bits(scales[0], want.scales)


def test_a_recipe_that_experts_lack_is_refused():
    with pytest.raises(ValueError, match="use fp8_block, fp8_row"):
        training.grouped_linear(normal((4, 32)), normal((1, 8, 32)), np.int32([4]), recipe="fp8")
