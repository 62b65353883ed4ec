"""`autocast` of two Llama-3-8B layers, against the same layers with jaxq's calls written out."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

import jaxq
from benchmarks import llama
from benchmarks.clock import race
from benchmarks.measurement import ROUNDS, Row, require
from jaxq.formats.typing import PyTree

GROUP = "autocast"
_LAYERS, _MANY, _FEW = 2, (8, 512), (16, 1)

Model = Callable[[PyTree, jax.Array], jax.Array]


def measure() -> Iterator[Row]:
    stack = {name: _normal((_LAYERS, *shape), seed) / 64 for seed, (name, shape) in enumerate(llama.SHAPES.items())}
    layers = [{name: each[index] for name, each in stack.items()} for index in range(_LAYERS)]
    for kind, params in (("scanned", stack), ("unrolled", layers)):
        yield _training(kind, params)
        packed = jaxq.quantize_params(llama.run, params, _normal((*_FEW, llama.WIDTH)), format="nvfp4")
        yield from (_inference(kind, packed, tokens) for tokens in (_FEW, _MANY))


def _training(kind: str, params: PyTree) -> Row:
    """The weights are [in, out] for `autocast`, and [out, in] for the calls."""

    def step(model: Model, params: PyTree) -> Callable[[], PyTree]:
        loss = jax.value_and_grad(lambda params, x: jnp.square(model(params, x).astype(jnp.float32)).mean(), (0, 1))
        return functools.partial(jax.jit(loss), params, _normal((*_MANY, llama.WIDTH)))

    ours = step(jaxq.autocast(llama.run, "fp8"), params)
    peer = step(functools.partial(llama.run, product=jaxq.training.linear), jax.tree.map(jnp.matrix_transpose, params))
    work = f"training in fp8, {kind}, {_MANY[0] * _MANY[1]} tokens"
    require(_agree(ours()[1][1], peer()[1][1]), work)
    return _raced(work, ours, peer)


def _inference(kind: str, packed: PyTree, tokens: tuple[int, int]) -> Row:
    x, work = _normal((*tokens, llama.WIDTH)), f"nvfp4 weights, {kind}, {tokens[0] * tokens[1]} tokens"
    qarrays = jax.tree.map(lambda each: each.matrices, packed, is_leaf=lambda each: isinstance(each, jaxq.PackedParam))
    ours = functools.partial(jax.jit(jaxq.autocast(llama.run)), packed, x)
    peer = functools.partial(jax.jit(functools.partial(llama.run, product=jaxq.linear)), qarrays, x)
    require(_agree(ours(), peer()), work)
    return _raced(work, ours, peer)


def _raced(work: str, ours: Callable[[], PyTree], peer: Callable[[], PyTree]) -> Row:
    times = race({"ours": ours, "peer": peer}, ROUNDS)
    return Row(GROUP, work, times["ours"], "written-out calls", times["peer"])


def _agree(got: jax.Array, want: jax.Array) -> jax.Array:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.linalg.vector_norm(got - want) < 0.05 * jnp.linalg.vector_norm(want)


def _normal(shape: tuple[int, ...], seed: int = 99) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)
