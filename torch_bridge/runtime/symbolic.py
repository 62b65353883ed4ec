"""A program's output shapes for fake tensors, whose sizes may be symbols."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import torch
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh
from jax.tree_util import PyTreeDef
from torch import Tensor

from torch_bridge.runtime import buckets
from torch_bridge.runtime.buckets import Shape
from torch_bridge.runtime.cache import Cache
from torch_bridge.runtime.devices import prepare_jax
from torch_bridge.runtime.dtypes import to_jax_dtype, to_torch_dtype
from torch_bridge.runtime.program import Aval, Program
from torch_bridge.runtime.typing import PyTree

# The CPU's path has the same shapes as the kernels, and does not need to know them.
_AS_ON_A_CPU = AbstractMesh((), (), abstract_device=AbstractDevice("cpu", None, "cpu"))
_ANY_ROWS = 8191  # A prime, which is unlikely to be another axis too.


class Result(NamedTuple):
    structure: PyTreeDef
    leaves: list[tuple[list[int | torch.SymInt], torch.dtype]]


_concrete: Cache[Result] = Cache(1024)


def result(program: Program, tensors: Sequence[Tensor]) -> Result:
    """Symbols stay symbols where JAX can carry them through. Any other is fixed, and torch then guards on its value."""
    shapes: list[PyTree] = [tuple(t.shape) for t in tensors]
    sizes: list[PyTree] = [size for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
    if not sizes:
        key = (program, *[(t.shape, t.dtype) for t in tensors])
        return _concrete.get(key) or _concrete.put(key, _trace(program, tensors, shapes, {}))
    leading: list[PyTree] = [size for size in tensors[0].shape[:-1] if isinstance(size, torch.SymInt)]
    for free in (sizes, leading):
        with contextlib.suppress(Exception):  # JAX has many ways to refuse a symbol. A bad call fails again below.
            return _trace(program, tensors, shapes, {str(size): size for size in free})
    if rows := buckets.shared_leading(shapes, program.has_rows, program.row_rank):
        with contextlib.suppress(RuntimeError):
            return _as_for_a_bucket(program, tensors, shapes, rows)
    return _trace(program, tensors, shapes, {})


def _as_for_a_bucket(program: Program, tensors: Sequence[Tensor], shapes: Sequence[Shape], leading: Shape) -> Result:
    flat = buckets.flat(leading, _ANY_ROWS)
    structure, leaves = _trace(program, tensors, buckets.with_leading(shapes, program.has_rows, leading, flat), {})
    traced: list[PyTree] = [tuple(shape) for shape, _ in leaves]
    own = buckets.with_leading(traced, program.outputs_have_rows(structure), flat, leading)
    return Result(structure, [(list(shape), dtype) for shape, (_, dtype) in zip(own, leaves, strict=True)])


def _trace(
    program: Program, tensors: Sequence[Tensor], shapes: Sequence[Shape], free: dict[str, torch.SymInt]
) -> Result:
    symbols = jax.export.symbolic_shape(",".join(f"size{index}" for index in range(len(free)))) if free else ()
    to_symbol = dict(zip(free, symbols, strict=True))
    to_size = {str(symbol): size for symbol, size in zip(symbols, free.values(), strict=True)}

    def converted(shape: Sequence[PyTree], table: dict[str, PyTree]) -> list[PyTree]:
        return [table[str(size)] if str(size) in table else int(size) for size in shape]

    inputs = [
        Aval(converted(shape, to_symbol), to_jax_dtype(t.dtype)) for t, shape in zip(tensors, shapes, strict=True)
    ]
    prepare_jax()
    with use_abstract_mesh(_AS_ON_A_CPU), program.precision(inputs):
        leaves, structure = jax.tree.flatten(jax.eval_shape(lambda *arrays: program(*arrays), *inputs))
    return Result(structure, [(converted(each.shape, to_size), to_torch_dtype(each.dtype)) for each in leaves])
