"""The quantizers and fused ops, against the time that a copy of their bytes takes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import torch

import jaxq
import torch_bridge
from benchmarks.clock import race
from benchmarks.measurement import ROUNDS, Copies, Row, ceilings, randn, require
from jaxq.formats.typing import PyTree

SHAPE = (16384, 4096)
QUANTIZERS, RMSQUANT_FEW, RMSQUANT_MANY = "quantizers", "rmsquant, few rows", "rmsquant"
READ_ONCE = "quantizers that read twice, by the bytes that must move"
RMSQUANT_WIDTHS = "rmsquant, other widths"


def measure() -> Iterator[Row]:
    x = randn(*SHAPE)
    yield _measure(QUANTIZERS, "act_qdq", jaxq.act_qdq, [x])
    swiglu = functools.partial(jaxq.swiglu_qdq, limit=10)
    yield _measure(
        QUANTIZERS, "swiglu_qdq", swiglu, [x, randn(*SHAPE), torch.rand(SHAPE[0], device="cuda")], tolerance=1e-3
    )
    for format in map(jaxq.get_format, jaxq.format_names()):
        for op in (jaxq.quantize, jaxq.fake_quantize):
            work, function = f"{op.__name__} {format.name}", functools.partial(op, format=format)
            yield (row := _measure(QUANTIZERS, work, function, [x], reads=2 if format.has_outer_scale else 1))
            if format.has_outer_scale:
                least = row.ceiling_us - x.nbytes / ceilings().bytes_per_us
                yield dataclasses.replace(row, group=READ_ONCE, ceiling_us=least)
    for rows in (1, 8, 32, 16384):
        group = RMSQUANT_FEW if rows <= 32 else RMSQUANT_MANY
        yield _measure(group, f"{rows}x2048", jaxq.rmsquant, rmsquant_inputs(rows), tolerance=1e-3)
    for width in (576, 2880, 4096, 8192, 14336, 16384):
        yield _measure(RMSQUANT_WIDTHS, f"4096x{width}", jaxq.rmsquant, rmsquant_inputs(4096, width), tolerance=1e-3)


def rmsquant_inputs(rows: int, width: int = 2048) -> list[PyTree]:
    bounds = torch.tensor(jaxq.lloyd_max(width).bounds, device="cuda")
    return [randn(rows, width), randn(width), *torch_bridge.rotation(width, device="cuda"), bounds]


def _measure(
    group: str,
    work: str,
    op: Callable[..., PyTree],
    tensors: list[torch.Tensor],
    *,
    reads: int = 1,
    tolerance: float = 0,
) -> Row:
    """`tolerance` is the share of results that may differ from the reference's."""
    inputs = Copies(*tensors)
    contestants = {
        "ours": inputs.in_jax(jax.jit(op)),
        "xla": inputs.in_jax(jax.jit(functools.partial(op, backend="xla"))),
    }
    got, want = (jax.tree.leaves(contestant()) for contestant in contestants.values())
    require(_agree(got, want, tolerance), work)
    times = race(contestants, ROUNDS)
    traffic = reads * sum(tensor.nbytes for tensor in tensors) + sum(array.nbytes for array in got)
    return Row(group, work, times["ours"], "our XLA path", times["xla"], traffic / ceilings().bytes_per_us)


@functools.partial(jax.jit, static_argnums=2)
def _agree(got: list[jax.Array], want: list[jax.Array], tolerance: float) -> jax.Array:
    def agree(a: jax.Array, b: jax.Array) -> jax.Array:
        if tolerance and a.dtype == jnp.float32:  # Norms.
            return jnp.allclose(a, b, rtol=2e-6, atol=1e-9)
        bits = f"uint{8 * a.itemsize}"
        return jnp.sum(a.view(bits) != b.view(bits)) <= int(tolerance * a.size)

    return jnp.stack(jax.tree.map(agree, got, want)).all()
