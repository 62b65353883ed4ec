"""The quantizers and fused ops, against the time that a copy of their bytes takes."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import torch

import jaxq
import torch_bridge
from benchmarks.clock import race
from benchmarks.measurement import ROUNDS, Copies, Count, Row, beside_a_copy, randn, require
from jaxq.formats.typing import PyTree

SHAPE = (16384, 4096)
QUANTIZERS, RMSQUANT_FEW, RMSQUANT_MANY = "quantizers", "rmsquant, few rows", "rmsquant"
READ_ONCE = "quantizers that read twice, by the bytes that must move"
RMSQUANT_WIDTHS = "rmsquant, other widths"
_OPS: dict[str, Callable[..., PyTree]] = {"quantize": jaxq.quantize, "fake_quantize": jaxq.fake_quantize}
_NOT_EXACT = 1e-3


def measure() -> Iterator[Row | Count]:
    x = randn(*SHAPE)
    yield beside_a_copy(QUANTIZERS, "act_qdq", *_time_and_traffic(jaxq.act_qdq, [x]))
    swiglu, tensors = (
        functools.partial(jaxq.swiglu_qdq, limit=10),
        [x, randn(*SHAPE), torch.rand(len(x), device="cuda")],
    )
    yield beside_a_copy(QUANTIZERS, "swiglu_qdq", *_time_and_traffic(swiglu, tensors, _NOT_EXACT))
    for format, (name, op) in itertools.product(jaxq.format_names(), _OPS.items()):
        work, (time, traffic) = f"{name} {format}", _time_and_traffic(functools.partial(op, format=format), [x])
        if jaxq.get_format(format).has_outer_scale:  # A pass for the largest value comes first.
            yield beside_a_copy(READ_ONCE, work, time, traffic)
            traffic += x.nbytes
        yield beside_a_copy(QUANTIZERS, work, time, traffic)
    for rows in (1, 8, 32):
        yield Count(RMSQUANT_FEW, f"{rows}x2048", _rmsquant(rows, 2048)[0])
    yield beside_a_copy(RMSQUANT_MANY, "16384x2048", *_rmsquant(16384, 2048))
    for width in (576, 2880, 4096, 8192, 14336, 16384):
        yield beside_a_copy(RMSQUANT_WIDTHS, f"4096x{width}", *_rmsquant(4096, width))


def rmsquant_inputs(rows: int, width: int = 2048) -> list[PyTree]:
    bounds = torch.tensor(jaxq.lloyd_max(width).bounds, device="cuda")
    return [randn(rows, width), randn(width), *torch_bridge.rotation(width, device="cuda"), bounds]


def _rmsquant(rows: int, width: int) -> tuple[float, int]:
    return _time_and_traffic(jaxq.rmsquant, rmsquant_inputs(rows, width), _NOT_EXACT)


def _time_and_traffic(
    op: Callable[..., PyTree], tensors: list[torch.Tensor], tolerance: float = 0
) -> tuple[float, int]:
    """Microseconds, and bytes in and out. `tolerance` is the share of results that may differ from the reference's."""
    inputs = Copies(*tensors)
    ours, reference = (inputs.in_jax(jax.jit(each)) for each in (op, functools.partial(op, backend="xla")))
    got, want = jax.tree.leaves(ours()), jax.tree.leaves(reference())
    require(_agree(got, want, tolerance), f"{op} on {tuple(tensors[0].shape)}")
    traffic = sum(tensor.nbytes for tensor in tensors) + sum(array.nbytes for array in got)
    return race({"ours": ours}, ROUNDS)["ours"], traffic


@functools.partial(jax.jit, static_argnums=2)
def _agree(got: list[jax.Array], want: list[jax.Array], tolerance: float) -> jax.Array:
    def agree(a: jax.Array, b: jax.Array) -> jax.Array:
        if tolerance and a.dtype == jnp.float32:  # Norms.
            return jnp.allclose(a, b, rtol=2e-6, atol=1e-9)
        bits = f"uint{8 * a.itemsize}"
        return jnp.sum(a.view(bits) != b.view(bits)) <= int(tolerance * a.size)

    return jnp.stack(jax.tree.map(agree, got, want)).all()
