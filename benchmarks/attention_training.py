"""Whether a small transformer that trains with 4-bit attention beats one whose attention is rounded afterwards."""

import functools
import statistics
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxq
from benchmarks.measurement import Count
from benchmarks.small_model import Size, normed, optimizer_for, passages_for
from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.typing import PyTree

LOSSES, GAIN = "held-out loss, by attention's format", "loss after training with 4-bit attention"
SIZE, SEEDS = Size(layers=4, width=256, context=256, batch=16, steps=600), range(3)
_HEAD_WIDTH = 64


def measure(formats: tuple[str, ...] = ("nvfp4", "mxfp4")) -> Iterator[Count]:
    wide = [_train(seed, None) for seed in SEEDS]
    yield Count(LOSSES, "bf16", statistics.mean(_held_out_loss(each, None) for each in wide))
    for format in formats:
        afterwards = [_held_out_loss(each, format) for each in wide]
        trained = [_held_out_loss(_train(seed, format), format) for seed in SEEDS]
        yield Count(LOSSES, f"bf16, rounded to {format} afterwards", statistics.mean(afterwards))
        yield Count(LOSSES, f"trained in {format}", statistics.mean(trained))
        for seed, ours, theirs in zip(SEEDS, trained, afterwards, strict=True):
            yield Count(GAIN, f"{format} over rounding afterwards, seed {seed}", ours / theirs)


def _train(seed: int, format: str | None) -> PyTree:
    """A seed sets the first weights and the batches."""
    random, passages = np.random.default_rng(seed), passages_for(SIZE)[0]
    params = _initial(random)
    state = jax.jit(optimizer_for(SIZE.steps).init)(params)
    for _ in range(SIZE.steps):
        params, state = _step(params, state, random.choice(passages, SIZE.batch), format)
    return params


@functools.partial(jax.jit, static_argnums=3)
def _step(params: PyTree, state: PyTree, text: jax.Array, format: str | None) -> PyTree:
    updates, state = optimizer_for(SIZE.steps).update(jax.grad(_loss)(params, text, format), state, params)
    return optax.apply_updates(params, updates), state


def _held_out_loss(params: PyTree, format: str | None) -> float:
    return float(_loss(params, passages_for(SIZE)[1], format))


def _initial(random: np.random.Generator) -> PyTree:
    def matrix(*shape: int) -> jax.Array:
        return jnp.asarray(random.standard_normal(shape, F32) * shape[-2] ** -0.5)

    width = SIZE.width
    sides = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    return matrix(256, width), [matrix(SIZE.layers, *each) for each in sides], matrix(width, 256)


@functools.partial(jax.jit, static_argnums=2)
def _loss(params: PyTree, text: jax.Array, format: str | None) -> jax.Array:
    def block(x: jax.Array, weights: PyTree) -> tuple[jax.Array, None]:
        qkv, out, up, down = (each.astype(BF16) for each in weights)
        q, k, v = jnp.split((normed(x).astype(BF16) @ qkv).reshape(*x.shape[:2], -1, _HEAD_WIDTH), 3, 2)
        x += jaxq.attention(_rotated(q), _rotated(k), v, format=format, is_causal=True).reshape(x.shape) @ out
        return x + jax.nn.gelu(normed(x).astype(BF16) @ up) @ down, None

    embedding, blocks, head = params
    logits = normed(jax.lax.scan(block, embedding[text[:, :-1]], blocks)[0]) @ head
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def _rotated(x: jax.Array) -> jax.Array:
    """Rotary position embeddings."""
    angles = np.outer(np.arange(x.shape[1]), 1e4 ** -np.linspace(0, 1, _HEAD_WIDTH // 2)).astype(F32)[:, None]
    (first, second), cos, sin = jnp.split(x, 2, -1), np.cos(angles), np.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
