"""Chooses how to split a program on Auto axes, from what XLA proposes. Any choice is right: XLA moves arrays."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, Sharding

from jaxq.formats.sharding import Names, count_of, refuse_cuts, spec_of
from jaxq.runtime.partitioning.axes import Axes, Label, is_capital, small
from jaxq.runtime.partitioning.program import Port, Program

Wish = tuple[Label, Hashable]  # To split that label over that mesh axis.
Local = Callable[..., list[jax.Array]]


def partition(
    program: Program, mesh: Mesh, operands: Sequence[jax.ShapeDtypeStruct], results: Sequence[jax.ShapeDtypeStruct]
) -> tuple[Mesh, Local, list[NamedSharding], tuple[NamedSharding, ...]]:
    """`custom_partitioning`'s callback: what each device runs, and the shardings of its results and operands."""
    whole = Axes(mesh.abstract_mesh, rank=len(program.rows))
    wishes = _wishes(program, mesh, [each.sharding for each in (*results, *operands)])
    axes = functools.reduce(functools.partial(_granted, program), wishes, whole)
    try:
        local = _on_a_shard(program, axes)
    except ValueError as error:  # A block would be cut.
        warnings.warn(f"{program.op}: {error}. It is gathered instead", stacklevel=1)
        axes, local = _fitting(program, wishes, whole)
    return (
        mesh,
        local,
        [_sharding(port, axes, mesh) for port in program.results],
        tuple(_sharding(port, axes, mesh) for port in program.operands),
    )


def _wishes(program: Program, mesh: Mesh, shardings: Sequence[Sharding | None]) -> list[Wish]:
    """The most pressing first. Results come before operands, since they tell what the rest of the program wants."""
    flattens = any("#" in port.labels for port in program.ports)
    plain, capitals, moved = list[Wish](), list[Wish](), list[Wish]()
    for port, sharding in zip((*program.results, *program.operands), shardings, strict=True):
        for label, names in zip(port.labels, _splits(sharding, len(port.shape), mesh), strict=True):
            if flattens and label in ("#", *range(len(program.rows))) and label != program.leading_row_axis:
                moved += [(program.leading_row_axis, name) for name in names if program.rows]
            elif label != "_":
                (capitals if is_capital(label) else plain).extend((label, name) for name in names)
    # Whether a capital's parts are gathered depends on the rows, so it has the last word.
    moved = [wish for wish in moved if wish[1] not in {name for _, name in capitals}]
    return list(dict.fromkeys(plain + moved + capitals))


def _splits(sharding: Sharding | None, rank: int, mesh: Mesh) -> Iterator[Names]:
    """The mesh axes of each axis. JAX's own decoding raises for a split over part of one, which Shardy may propose."""
    if sharding is None:
        yield from [()] * rank
        return
    slices = sharding.devices_indices_map((mesh.size,) * rank)
    far_ends = {
        name: mesh.devices[tuple(-1 if each == name else 0 for each in mesh.axis_names)] for name in mesh.axis_names
    }
    for axis in range(rank):
        origin = slices[mesh.devices.flat[0]][axis].start or 0
        distances = {name: abs((slices[device][axis].start or 0) - origin) for name, device in far_ends.items()}
        yield tuple(sorted(filter(distances.get, distances), key=lambda name: -distances[name]))


def _granted(program: Program, axes: Axes, wish: Wish) -> Axes:
    """Unless the mesh axis is taken."""
    label, name = wish
    if not (is_capital(label) and name in axes("*")):
        label = small(label)
    if any(name in names for each, names in axes.names.items() if each == label or is_capital(each)):
        return axes
    wider = dataclasses.replace(axes, names=axes.names | {label: (*axes.names.get(label, ()), name)})
    return axes if any(wider.clash((*program.batches, *port.labels)) for port in program.ports) else wider


def _fitting(program: Program, wishes: Sequence[Wish], axes: Axes) -> tuple[Axes, Local]:
    """Grants only the wishes that the body accepts."""
    local = _on_a_shard(program, axes)
    for wish in wishes:
        if (wider := _granted(program, axes, wish)) is not axes:
            try:
                axes, local = wider, _on_a_shard(program, wider)
            except ValueError:
                continue
    return axes, local


def _on_a_shard(program: Program, axes: Axes) -> Local:
    """The body for that split. Raises ValueError if it cannot be."""
    manual = axes.mesh.update(axis_types=(AxisType.Manual,) * len(axes.mesh.axis_names))
    body = jax.jit(functools.partial(program.body, axes))

    def local(*operands: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(manual):  # So that ops inside are not split again.
            return body(*operands)

    def shard_of(port: Port) -> jax.ShapeDtypeStruct:
        counts = [count_of(axes.of(label), axes.mesh) for label in port.labels]
        refuse_cuts("an array", port.shape, counts, ())
        return jax.ShapeDtypeStruct([a // b for a, b in zip(port.shape, counts, strict=True)], port.dtype)

    jax.make_jaxpr(local, axis_env=list(axes.mesh.shape.items()))(*map(shard_of, program.operands))
    for port in program.results:
        shard_of(port)
    return local


def _sharding(port: Port, axes: Axes, mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, spec_of(list(map(axes.of, port.labels))))
