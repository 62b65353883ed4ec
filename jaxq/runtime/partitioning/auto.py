"""Auto axes, where only XLA knows how arguments are split. `custom_partitioning` hears that as it compiles."""

import functools
from collections.abc import Callable

import jax
from jax.sharding import AbstractMesh

from jaxq.formats.qarray import QArray
from jaxq.formats.sharding import units_of
from jaxq.formats.typing import PyTree
from jaxq.runtime.partitioning.axes import Axes
from jaxq.runtime.partitioning.labels import Arguments, labelled, rank_of_rows
from jaxq.runtime.partitioning.program import Program, ports_of
from jaxq.runtime.partitioning.split import call_split


def mesh_of(values: PyTree) -> AbstractMesh | None:
    """One of several devices whose axes are all Auto, which is all that `custom_partitioning` can split."""
    leaves = jax.tree.leaves(values)
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in leaves)
    mesh = next((each for each in meshes if not each.empty), None)
    if (
        mesh is None
        or mesh.size == 1
        or not mesh.are_all_axes_auto
        or not jax.config.values["jax_use_shardy_partitioner"]
    ):
        return None
    return mesh if all(leaf.size for leaf in leaves) else None


def over_shards(
    mesh: AbstractMesh, op: str, body: Callable[..., PyTree], results: PyTree, arguments: Arguments, values: PyTree
) -> PyTree:
    """Derivatives are those of the body on whole arrays. They need no kernel, so XLA can split them."""
    body, values = _without_keys(body, values)
    on_whole_arrays = jax.jit(functools.partial(body, Axes()))
    traced = on_whole_arrays.trace(*values)
    if traced.jaxpr.effects:  # Such as the name of an outer vmap's axis, which XLA's callback could not see.
        return on_whole_arrays(*values)
    layout = {name: (value, labels) for (name, (_, labels)), value in zip(arguments.items(), values, strict=True)}
    program = _program(mesh, op, body, layout, {"result": (traced.out_info, results)})
    structure = jax.tree.structure(traced.out_info)

    @jax.custom_jvp
    def split(*values: PyTree) -> PyTree:
        return jax.tree.unflatten(structure, call_split(program, *jax.tree.leaves(values)))

    split.defjvp(lambda primals, tangents: (split(*primals), jax.jvp(on_whole_arrays, primals, tangents)[1]))
    return split(*values)


def _without_keys(body: Callable[..., PyTree], values: PyTree) -> tuple[Callable[..., PyTree], PyTree]:
    """`custom_partitioning` takes a PRNG key only as its bits."""
    kinds = jax.tree.map(lambda each: jax.random.key_impl(each) if _is_key(each) else "", values)

    def on_bits(axes: Axes, *bits: PyTree) -> PyTree:
        keys = jax.tree.map(lambda each, kind: jax.random.wrap_key_data(each, impl=kind) if kind else each, bits, kinds)
        return body(axes, *keys)

    return on_bits, jax.tree.map(lambda each: jax.random.key_data(each) if _is_key(each) else each, values)


def _is_key(array: jax.Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _program(
    mesh: AbstractMesh, op: str, body: Callable[..., PyTree], arguments: Arguments, results: Arguments
) -> Program:
    """It outlives the trace, and so holds no tracer."""
    arrays = list(labelled(arguments))
    whole = Axes(rank=rank_of_rows(arrays))
    structure = jax.tree.structure(tuple(value for value, _ in arguments.values()))
    labels = {name: own for name, (_, own) in arguments.items()}

    def on_leaves(axes: Axes, *leaves: jax.Array) -> list[jax.Array]:
        values = jax.tree.unflatten(structure, leaves)
        for name, array, own in labelled(dict(zip(labels, zip(values, labels.values(), strict=True), strict=True))):
            if isinstance(array, QArray):
                axes.keep_blocks(name, array.shape, own, units_of(array.format))
        return jax.tree.leaves(body(axes, *values))

    rows = next((array.shape[: whole.rank] for _, array, own in arrays if "*" in own), ())
    return Program(
        mesh, op, on_leaves, list(ports_of(arrays, whole)), list(ports_of(list(labelled(results)), whole)), rows
    )
