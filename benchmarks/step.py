"""The forward and backward passes of two whole Llama-3-8B layers, with cuDNN's attention."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp

import jaxq
from benchmarks import llama
from benchmarks.clock import seconds
from benchmarks.measurement import Row, require
from jaxq import training
from jaxq.formats.typing import PyTree

FUSED, AUTOCAST = "a training step, with fused casts", "a training step, under autocast"
_LAYERS, _TOKENS, _LENGTHS, _HEAD, _EPS = 2, 8192, (4096, 8192), 128, 1e-5
_ROUNDS, _STEPS_IN_A_ROW = 5, 8


@dataclasses.dataclass(frozen=True)
class Ops:
    """What a layer is made of, but for attention."""

    norm: Callable[..., PyTree]
    swiglu: Callable[..., PyTree]
    product: Callable[..., jax.Array]


def _norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + _EPS) * scale).astype(x.dtype)


PLAIN = Ops(_norm, lambda x, gate, up: jax.nn.silu(x @ gate) * (x @ up), jnp.matmul)


def fused(recipe: str) -> Ops:
    return Ops(
        functools.partial(training.rms_norm, eps=_EPS, recipe=recipe),
        functools.partial(training.swiglu, recipe=recipe, transposed=True),
        functools.partial(training.linear, recipe=recipe, transposed=True),
    )


def run(ops: Ops, layers: Sequence[llama.Layer], x: jax.Array) -> jax.Array:
    for w in layers:
        normed = ops.norm(x, w["first_norm"])
        q, k, v = (ops.product(normed, w[name]).reshape(*x.shape[:2], -1, _HEAD) for name in "qkv")
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
        x += ops.product(attended.reshape(x.shape), w["o"])
        x += ops.product(ops.swiglu(ops.norm(x, w["second_norm"]), w["gate"], w["up"]), w["down"])
    return x


def both_passes(model: Callable[..., jax.Array]) -> Callable[..., PyTree]:
    return jax.jit(
        jax.value_and_grad(lambda layers, x: jnp.square(model(layers, x).astype(jnp.float32)).mean(), (0, 1))
    )


def inputs(length: int) -> tuple[PyTree, jax.Array]:
    keys = iter(jax.random.split(jax.random.key(0), 1 + _LAYERS * len(llama.SHAPES)))

    def normal(*shape: int) -> jax.Array:
        """Drawn in bf16 it would have few values, and a mean that rounding moves."""
        return jax.random.normal(next(keys), shape).astype(jnp.bfloat16)

    norms = dict.fromkeys(("first_norm", "second_norm"), jnp.ones(llama.WIDTH, jnp.bfloat16))
    layers = [{name: normal(*shape) / 128 for name, shape in llama.SHAPES.items()} | norms for _ in range(_LAYERS)]
    return layers, normal(_TOKENS // length, length, llama.WIDTH)


def measure() -> Iterator[Row]:
    plain = functools.partial(run, PLAIN)
    models: dict[str, Callable[..., jax.Array]] = {
        "bf16": plain,
        FUSED: functools.partial(run, fused("fp8")),
        AUTOCAST: jaxq.autocast(plain, "fp8"),
    }
    for length in _LENGTHS:
        arrays, work = inputs(length), f"fp8, {_TOKENS // length} x {length} tokens"
        steps = {name: functools.partial(both_passes(model), *arrays) for name, model in models.items()}
        for name in (FUSED, AUTOCAST):
            require(all(map(_is_near, *(jax.tree.leaves(steps[each]()) for each in (name, "bf16")))), f"{name}, {work}")
        times = _race(steps)
        yield from (Row(name, work, times[name], "bf16", times["bf16"]) for name in (FUSED, AUTOCAST))


def _race(steps: Mapping[str, Callable[[], PyTree]]) -> dict[str, float]:
    """Wall times in microseconds. Steps follow each other as in training, since the clock rate falls under load."""

    def run_some(step: Callable[[], PyTree]) -> None:
        jax.block_until_ready([step()[0] for _ in range(_STEPS_IN_A_ROW)])

    rounds = [
        {name: seconds(functools.partial(run_some, step)) for name, step in steps.items()} for _ in range(_ROUNDS)
    ]
    return {name: statistics.median(each[name] for each in rounds) * 1e6 / _STEPS_IN_A_ROW for name in steps}


@jax.jit
def _is_near(got: jax.Array, want: jax.Array) -> jax.Array:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.linalg.vector_norm(got - want) < 0.2 * jnp.linalg.vector_norm(want)
