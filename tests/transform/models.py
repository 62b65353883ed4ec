"""One small transformer, written four ways by someone who has not heard of jaxq.

Each builder takes the same weights, as [layers, in, out], and returns `fn` and its `params`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.oracle import F32
from tests.support import normal

LAYERS, VOCABULARY, WIDTH, HEADS, HEAD, INNER = 2, 32, 32, 2, 16, 64
SHAPES = {**dict.fromkeys("qkvo", (WIDTH, WIDTH)), "up": (WIDTH, INNER), "down": (INNER, WIDTH)}
WEIGHTS = {name: normal((LAYERS, *shape), F32, seed) / 6 for seed, (name, shape) in enumerate(SHAPES.items())}
TABLE, HEAD_WEIGHT = normal((VOCABULARY, WIDTH), F32, 7), normal((WIDTH, VOCABULARY), F32, 8) / 6
TOKENS = np.arange(16).reshape(2, 8) * 5 % VOCABULARY


def attend(q, k, v):
    """Of [..., tokens, heads, width]."""
    return jnp.einsum("...hts,...shd->...thd", jax.nn.softmax(jnp.einsum("...thd,...shd->...hts", q / 4, k)), v)


def by_hand(weights, tokens, product):
    """`product(x, w)` takes w as [in, out]."""
    x = jnp.asarray(TABLE)[tokens]
    for layer in range(LAYERS):
        w = {name: each[layer] for name, each in weights.items()}
        q, k, v = (product(x, w[name]).reshape(*tokens.shape, HEADS, HEAD) for name in "qkv")
        x += product(attend(q, k, v).reshape(x.shape), w["o"])
        x += product(jnp.tanh(product(x, w["up"])), w["down"])
    return x @ HEAD_WEIGHT


def _with_heads(name, w):
    shapes = {**dict.fromkeys("qkv", (WIDTH, HEADS, HEAD)), "o": (HEADS, HEAD, WIDTH)}
    return w.reshape(*w.shape[:-2], *shapes.get(name, w.shape[-2:]))


def plain(weights):
    @jax.checkpoint
    def block(x, w):
        q, k, v = (jnp.einsum("btd,dhk->bthk", x, w[name]) for name in "qkv")
        x += jnp.einsum("bthk,hkd->btd", attend(q, k, v), w["o"])
        return x + jnp.tanh(x @ w["up"]) @ w["down"], None

    def fn(params, tokens):
        return jax.lax.scan(block, params["embedding"][tokens], params["layers"])[0] @ params["head"]

    layers = {name: _with_heads(name, each) for name, each in weights.items()}
    return fn, {"embedding": jnp.asarray(TABLE), "layers": layers, "head": HEAD_WEIGHT}


def linen(weights):
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x += nn.MultiHeadDotProductAttention(HEADS, use_bias=False, name="attention")(x)
            hidden = nn.Dense(INNER, use_bias=False, name="up")(x)
            return x + nn.Dense(WIDTH, use_bias=False, name="down")(jnp.tanh(hidden)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=LAYERS)
            x, _ = blocks(name="layers")(nn.Embed(VOCABULARY, WIDTH, name="table")(tokens), None)
            return nn.Dense(VOCABULARY, use_bias=False, name="head")(x)

    kernels = {name: {"kernel": _with_heads(name, each)} for name, each in weights.items()}
    attention = {long: kernels.pop(long[0]) for long in ("query", "key", "value", "out")}
    params = {"table": {"embedding": TABLE}, "layers": kernels | {"attention": attention}}
    return Model().apply, {"params": params | {"head": {"kernel": HEAD_WEIGHT}}}


def nnx(weights):
    nnx = pytest.importorskip("flax.nnx")
    options = {"use_bias": False, "kernel_init": nnx.initializers.zeros, "rngs": nnx.Rngs(0)}

    class Block(nnx.Module):
        def __init__(self, w):
            self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, keep_rngs=False, **options)
            self.up = nnx.Einsum("btd,df->btf", (WIDTH, INNER), kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
            self.down = nnx.Linear(INNER, WIDTH, **options)
            layers = {name[0]: getattr(self.attention, name) for name in ("query", "key", "value", "out")}
            for name, layer in (layers | {"up": self.up, "down": self.down}).items():
                layer.kernel[...] = _with_heads(name, w[name])

        def __call__(self, x):
            x += self.attention(x)
            return x + self.down(jnp.tanh(self.up(x)))

    class Model(nnx.Module):
        def __init__(self):
            self.table = nnx.Embed(VOCABULARY, WIDTH, embedding_init=lambda *_: jnp.asarray(TABLE), rngs=nnx.Rngs(0))
            self.layers = nnx.List(Block({name: each[i] for name, each in weights.items()}) for i in range(LAYERS))
            self.head = nnx.Linear(WIDTH, VOCABULARY, **options)
            self.head.kernel[...] = HEAD_WEIGHT

        def __call__(self, tokens):
            x = self.table(tokens)
            for layer in self.layers:
                x = layer(x)
            return self.head(x)

    return Model.__call__, Model()


def equinox(weights):
    eqx = pytest.importorskip("equinox")
    key = jax.random.key(0)

    def linear(w):
        return eqx.tree_at(lambda layer: layer.weight, eqx.nn.Linear(*w.shape, False, key=key), jnp.asarray(w.T))

    class Model(eqx.Module):
        table: eqx.nn.Embedding
        layers: list
        head: eqx.nn.Linear

        def __call__(self, tokens):
            x = jax.vmap(self.table)(tokens)
            for layer in self.layers:
                q, k, v = (jax.vmap(layer[name])(x).reshape(-1, HEADS, HEAD) for name in "qkv")
                x += jax.vmap(layer["o"])(attend(q, k, v).reshape(x.shape))
                x += jax.vmap(lambda row, layer=layer: layer["down"](jnp.tanh(layer["up"](row))))(x)
            return jax.vmap(self.head)(x)

    layers = [{name: linear(each[i]) for name, each in weights.items()} for i in range(LAYERS)]
    model = Model(eqx.nn.Embedding(weight=jnp.asarray(TABLE)), layers, linear(HEAD_WEIGHT))
    return lambda model, tokens: jax.vmap(model)(tokens), model


BUILDERS = plain, linen, nnx, equinox
