"""Runs an op on each device's shard.

An op labels its arguments' axes as einsum does. Axes with one label are split alike, for which an array that is whole
is sliced. Some labels are special:

    *   any leading axes, which are rows
    #   those rows, flattened
    _   an axis that must be whole; "" says that of a whole pytree
    N   a capital is split like its small letter, and further over any of the rows' mesh axes, as under FSDP;
        the op gathers those parts itself

On Explicit axes the arguments' types tell how they are split, and on Auto axes XLA does, while it compiles.
"""

from collections.abc import Callable

import jax

from jaxq.formats.bits import unfolded
from jaxq.formats.typing import PyTree
from jaxq.runtime.dispatch import Target
from jaxq.runtime.partitioning import auto, explicit
from jaxq.runtime.partitioning.axes import Axes, shared_maximum

__all__ = ["Axes", "is_on_a_mesh", "over_shards", "shared_maximum"]


def is_on_a_mesh(values: PyTree) -> bool:
    """Whether `over_shards` may split them."""
    return explicit.mesh_of(values) is not None or auto.mesh_of(values) is not None


def over_shards(
    body: Callable[..., PyTree], results: PyTree, target: Target | None = None, **arguments: tuple[PyTree, PyTree]
) -> PyTree:
    """`body(axes, *values)`, given each argument as `(value, labels)`. Labels are a string, or a pytree of them.

    `target` is that of the body's kernels. Without any, Auto axes are left to XLA.
    """
    values = jax.tree.map(unfolded, tuple(value for value, _ in arguments.values()))
    if (mesh := explicit.mesh_of(values)) is not None:
        return explicit.over_shards(mesh, body, results, arguments, values)
    if target and target.backend != "xla" and (mesh := auto.mesh_of(values)) is not None:
        return auto.over_shards(mesh, target.op, body, results, arguments, values)
    return body(Axes(), *values)
