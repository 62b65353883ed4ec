"""The forward and backward passes of one layer, casts included."""

import functools
from collections.abc import Callable, Iterator

import jax
import torch
from torch import Tensor

import jaxq
import torch_bridge
from benchmarks.clock import race
from benchmarks.measurement import ROUNDS, Copies, Row, randn, require

SHAPES = [(16384, 8192, 8192), (8192, 14336, 4096), (8192, 4096, 14336)]
COMPILED = "training, fp8 against torch's FP8"
GROUPS = {recipe: f"training, {recipe}" for recipe in ("fp8", "fp8_delayed", "fp8_row", "fp8_block")}


def measure() -> Iterator[Row]:
    for shape in SHAPES:
        yield from _measure_shape(*shape)


def _measure_shape(m: int, n: int, k: int) -> Iterator[Row]:
    inputs, work = Copies(randn(m, k), randn(n, k), randn(m, n)), f"{m}x{n}x{k}"
    contestants = {recipe: inputs.in_jax(_ours(recipe)) for recipe in GROUPS}
    contestants["compiled"] = inputs.in_torch(torch.compile(_in_torchs_fp8, dynamic=False))
    wanted = _in_bf16(*inputs.copies[0])  # The copies are alike.
    for name, contestant in contestants.items():
        for got, want in zip(contestant(), wanted, strict=True):
            got = got if name == "compiled" else torch_bridge.to_torch(got)
            require((got - want).norm(dtype=torch.float32) < 0.07 * want.norm(dtype=torch.float32), f"{name} {work}")
    times = race(contestants | {"bf16": inputs.in_torch(_in_bf16)}, ROUNDS)
    yield Row(COMPILED, work, times["fp8"], "compiled _scaled_mm", times["compiled"])
    for recipe, group in GROUPS.items():
        yield Row(group, work, times[recipe], "bf16", times["bf16"])


def _ours(recipe: str) -> Callable[..., tuple[jax.Array, ...]]:
    state = jaxq.training.new_state(recipe) if jaxq.training.get_recipe(recipe).history else None

    @jax.jit
    def both_passes(state: jax.Ref | None, x: jax.Array, w: jax.Array, g: jax.Array) -> tuple[jax.Array, ...]:
        y, pull_back = jax.vjp(functools.partial(jaxq.training.linear, recipe=recipe, state=state), x, w)
        gradients = pull_back(g)
        jaxq.training.advance(state)
        return y, *gradients

    return functools.partial(both_passes, state)


def _in_bf16(x: Tensor, w: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    return x @ w.T, g @ w, g.T @ x


def _in_torchs_fp8(x: Tensor, w: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    def cast(t: Tensor) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        scale = t.abs().max().float() / 448
        codes = (t.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return (codes, scale), (codes.T.contiguous(), scale)

    def product(left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor]) -> Tensor:
        return torch._scaled_mm(left[0], right[0].T, left[1], right[1], out_dtype=torch.bfloat16)

    (qx, qx_t), (qw, qw_t), (qg, qg_t) = cast(x), cast(w), cast(g)
    return product(qx, qw), product(qg, qw_t), product(qg_t, qx_t)
