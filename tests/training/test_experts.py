"""Trainable experts, against float64 products of the oracle's rounding of each expert's own rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq import training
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


def test_a_recipe_that_experts_lack_is_refused():
    with pytest.raises(ValueError, match="use fp8_block, fp8_row"):
        training.grouped_linear(normal((4, 32)), normal((1, 8, 32)), np.int32([4]), recipe="fp8")
