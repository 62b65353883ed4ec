"""What a number of rows costs that has no program of its own, in GPU time. 4224 rows run in the bucket of 6144."""

import functools
from collections.abc import Iterator
from unittest import mock

import jax
import torch

import jaxq
import torch_bridge
from benchmarks.clock import Contestant, race
from benchmarks.measurement import ROUNDS, Copies, Row, randn
from jaxq.formats.typing import PyTree
from torch_bridge.runtime import buckets

PADDED = "bridge, padded rows"
_ROWS, _WIDTH = 4224, 4096


def measure() -> Iterator[Row]:
    x, w, shape = randn(_ROWS, _WIDTH), randn(_WIDTH, _WIDTH), f"{_ROWS}x{_WIDTH}x{_WIDTH}"
    yield _row(
        f"act_qdq {_ROWS}x{_WIDTH}", Copies(x).in_torch(torch_bridge.act_qdq), Copies(x).in_jax(jax.jit(jaxq.act_qdq))
    )
    for format, act_format in (("nvfp4", None), ("fp8", "fp8")):
        inputs = Copies(x, torch_bridge.quantize(w, format))
        padded, exact = (functools.partial(each.linear, act_format=act_format) for each in (torch_bridge, jaxq))
        yield _row(
            f"{format}, act_format={act_format}, {shape}", inputs.in_torch(padded), inputs.in_jax(jax.jit(exact))
        )
    for recipe in ("fp8", "fp8_block"):
        layer = torch.nn.Linear(_WIDTH, _WIDTH, bias=False, device="cuda", dtype=torch.bfloat16)
        [trained] = torch_bridge.train_model(torch.nn.Sequential(layer), recipe)
        in_torch, in_jax = functools.partial(_step_in_torch, trained), functools.partial(_step_in_jax, recipe)
        yield _row(
            f"training in {recipe}, {shape}", Copies(x, x).in_torch(in_torch), Copies(x, w, x).in_jax(jax.jit(in_jax))
        )


def _row(work: str, padded: Contestant, exact: Contestant) -> Row:
    with mock.patch.object(buckets, "EXACT_SIZES", 0):
        times = race({"padded": padded, "exact": exact}, ROUNDS)
    return Row(PADDED, work, times["padded"], "its own shape", times["exact"])


def _step_in_torch(layer: torch.nn.Module, x: torch.Tensor, g: torch.Tensor) -> PyTree:
    return torch.autograd.grad(layer(x.requires_grad_()), [x, *layer.parameters()], g)


def _step_in_jax(recipe: str, x: jax.Array, w: jax.Array, g: jax.Array) -> PyTree:
    y, pull_back = jax.vjp(functools.partial(jaxq.training.linear, recipe=recipe), x, w)
    return y, pull_back(g)
