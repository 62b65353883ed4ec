"""The primitive around `custom_partitioning`.

A bare one has no rule for `vmap`, and JAX refuses it in an export, on an abstract mesh, and beside a second mesh.
"""

import functools
import uuid
from collections.abc import Sequence

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxq.formats.typing import PyTree
from jaxq.runtime import private_jax
from jaxq.runtime.partitioning.axes import Axes
from jaxq.runtime.partitioning.choice import partition
from jaxq.runtime.partitioning.program import Program
from jaxq.runtime.partitioning.propagation import sharding_rule

_split_p = Primitive("jaxq_split")
_split_p.multiple_results = True


def call_split(program: Program, *operands: jax.Array) -> list[jax.Array]:
    """On each device's shards or, where that turns out to be impossible, on whole arrays for XLA to partition."""
    return _split_p.bind(*operands, program=program)


@_split_p.def_impl
def _whole(*operands: jax.Array, program: Program) -> list[jax.Array]:
    return program.body(Axes(), *operands)


def _partitioned(*operands: jax.Array, program: Program) -> list[jax.Array]:
    on_whole_arrays = jax.jit(functools.partial(_whole, program=program))  # It hides constants, which JAX would refuse.
    split = custom_partitioning(lambda *operands: on_whole_arrays(*operands))
    split.def_partition(
        functools.partial(partition, program), decode_shardings=False, sharding_rule=sharding_rule(program)
    )
    if not jax.config.values["jax_remove_custom_partitioning_ptr_from_cache_key"]:
        return split(*operands)
    # The persistent cache does not see the body, and would confuse two whose arrays are alike.
    with set_xla_metadata(jaxq_program=uuid.uuid4().hex):
        return split(*operands)


@_split_p.def_abstract_eval
def _abstract_eval(*_avals: jax.core.ShapedArray, program: Program) -> list[jax.core.ShapedArray]:
    """Only types tell the next op that it is on Auto axes."""
    sharding = jax.NamedSharding(program.mesh, jax.P())
    return [jax.core.ShapedArray(port.shape, port.dtype, sharding=sharding) for port in program.results]


def _lower(context: mlir.LoweringRuleContext, *operands: PyTree, program: Program) -> PyTree:
    on_mesh = private_jax.on_mesh(context, program.mesh)
    return mlir.lower_fun(_partitioned if on_mesh else _whole)(on_mesh or context, *operands, program=program)


def _batch(
    _axis: object, args: Sequence[jax.Array], axes: Sequence[int | None], program: Program
) -> tuple[Sequence[jax.Array], Sequence[int | None]]:
    """The batch becomes one more label."""
    moved = [arg if axis is None else jax.numpy.moveaxis(arg, axis, 0) for arg, axis in zip(args, axes, strict=True)]
    is_batched = [axis is not None for axis in axes]
    if not any(is_batched):
        return call_split(program, *args), [None] * len(program.results)
    size = len(moved[is_batched.index(True)])
    return call_split(program.vmapped(size, is_batched), *moved), [0] * len(program.results)


mlir.register_lowering(_split_p, _lower)
batching.fancy_primitive_batchers[_split_p] = _batch
