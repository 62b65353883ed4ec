"""Explicit axes, where types tell how arguments are split. A call that needs one to be moved is refused."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.sharding import AbstractMesh

from jaxq.formats.qarray import QArray
from jaxq.formats.sharding import Names, names_of, shardings_of
from jaxq.formats.typing import PyTree
from jaxq.runtime import private_jax
from jaxq.runtime.partitioning.axes import Axes, Label, is_capital, small
from jaxq.runtime.partitioning.labels import Arguments, Labelled, labelled, rank_of_rows

_FIX = "move it with jax.sharding.reshard, since jaxq gathers nothing by itself"


def mesh_of(values: PyTree) -> AbstractMesh | None:
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(values))
    return next((each for each in meshes if set(each.explicit_axes) - private_jax.vmapped_mesh_axes()), None)


def over_shards(
    mesh: AbstractMesh, body: Callable[..., PyTree], results: PyTree, arguments: Arguments, values: PyTree
) -> PyTree:
    arrays = list(labelled(arguments))
    axes = _resolve(mesh, arrays, jax.tree.leaves(results))
    shardings = [shardings_of(array, axes.sharding(own), name=name) for name, array, own in arrays]
    shardings = jax.tree.unflatten(jax.tree.structure(values), jax.tree.leaves(shardings))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            functools.partial(body, axes),
            in_specs=jax.tree.map(lambda each: each.spec, shardings),
            out_specs=jax.tree.map(lambda each: axes.sharding(each).spec, results),
            axis_names=set(mesh.explicit_axes) - private_jax.vmapped_mesh_axes(),
        )(*jax.sharding.reshard(values, shardings))


def _resolve(mesh: AbstractMesh, arrays: Sequence[Labelled], results: Sequence[str]) -> Axes:
    axes = Axes(mesh, rank=rank_of_rows(arrays))
    sources: dict[Label, str] = {}
    for name, array, own in sorted(arrays, key=lambda each: any(map(is_capital, each.labels))):  # They need the rows.
        spec = jax.typeof(array.codes if isinstance(array, QArray) else array).sharding.spec
        for axis, (label, names) in enumerate(zip(axes.expand(own), names_of(spec, array.ndim), strict=True)):
            if not names or label == "#":
                continue
            source = f"{name}'s axis {axis} is split over {', '.join(map(repr, names))}"
            if label == "_":
                raise ValueError(f"{source}, but must be whole; {_FIX}")
            if is_capital(label):
                names, axes.names[label] = _kept_and_gathered(names, axes("*"), source)
            if names and axes.names.setdefault(small(label), names) != names:
                raise ValueError(f"{source}, but {sources[small(label)]}, and they must agree; {_FIX}")
            if names:
                sources.setdefault(small(label), source)
    for labels in {*(each.labels for each in arrays), *results}:
        if clash := axes.clash(axes.expand(labels)):
            raise ValueError(f"{sources[clash[0]]} and {sources[clash[1]]}, but only one of them can be; {_FIX}")
    return axes


def _kept_and_gathered(names: Names, rows: Names, source: str) -> tuple[Names, Names]:
    kept, gathered = tuple(each for each in names if each not in rows), tuple(each for each in names if each in rows)
    if kept + gathered != names:  # The gathered parts would not be neighbours.
        raise ValueError(f"{source}, but the rows' mesh axes must come last, as in {kept + gathered}; {_FIX}")
    return kept, gathered
