"""Evaluates a function of arrays on `Tile`s, one primitive at a time."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.interpreters.partial_eval import dce_jaxpr

from jaxq.formats.dtypes import F32
from jaxq.formats.primitives import PORTABLE, Primitives
from jaxq.formats.typing import PyTree
from jaxq.gpu.mosaic import ptx
from jaxq.gpu.mosaic.ptx import I32
from jaxq.gpu.mosaic.simt import words
from jaxq.gpu.mosaic.simt.cta import Cta
from jaxq.gpu.mosaic.simt.layout import LANE_BITS, REGISTER, Layout, Place, merged
from jaxq.gpu.mosaic.simt.tile import Tile
from jaxq.gpu.primitives import in_ptx
from jaxq.runtime.device import Device

_asm_p = Primitive("jaxq_asm")
_asm_p.def_abstract_eval(lambda first, *_others, code: first)

PTX = in_ptx(lambda code, *args: _asm_p.bind(*jnp.broadcast_arrays(*args), code=code))


def primitives_for(device: Device) -> Primitives:
    return PORTABLE if device.interprets else PTX


def apply(cta: Cta, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`function(*args)`, for pytrees of tiles. Every array in it must have sides that are powers of two."""
    shapes = jax.tree.map(lambda tile: jax.ShapeDtypeStruct(tile.layout.shape, tile.dtype), args)
    with jax.disable_jit(), jax.enable_x64(False):  # The first leaves no calls in it.
        traced, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    jaxpr, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)  # No compiler would drop PTX.
    tiles: dict[object, Tile] = dict(zip(jaxpr.invars, jax.tree.leaves(args), strict=True))

    def read(atom: object) -> Tile:
        if not isinstance(atom, Literal):
            return tiles[atom]
        value = np.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
        return Tile(cta, Layout(()), value.dtype, words.constant(value))

    for eqn in jaxpr.eqns:
        outputs = _RULES.get(eqn.primitive.name, _elementwise)(eqn, *map(read, eqn.invars))
        tiles.update(zip(eqn.outvars, outputs if eqn.primitive.multiple_results else [outputs], strict=True))
    return jax.tree.unflatten(jax.tree.structure(results), map(read, jaxpr.outvars))


def _result(eqn: JaxprEqn) -> jax.core.ShapedArray:
    aval = eqn.outvars[0].aval
    assert isinstance(aval, jax.core.ShapedArray)
    return aval


def _aligned(tiles: Sequence[Tile], shape: Sequence[int]) -> list[Tile]:
    tiles = [each.broadcast(shape, range(len(each.layout.axes))) for each in tiles]
    return [each.moved(merged([each.layout for each in tiles])) for each in tiles]


def _elementwise(eqn: JaxprEqn, *tiles: Tile) -> Tile:
    aligned, dtype = _aligned(tiles, _result(eqn).shape), _result(eqn).dtype
    registers = _on_fragments(eqn, tiles[0].cta, [each.registers for each in aligned], tiles[-1].dtype, dtype)
    return dataclasses.replace(aligned[0], dtype=dtype, registers=registers)


def _on_fragments(eqn: JaxprEqn, cta: Cta, fragments: list[jax.Array], source: np.dtype, dtype: np.dtype) -> jax.Array:
    match eqn.primitive.name:
        case "jaxq_asm":
            return ptx.elementwise(eqn.params["code"], *fragments)
        case "convert_element_type":
            return words.converted(cta, fragments[0], source, dtype)
        case "bitcast_convert_type":
            return words.reinterpreted(fragments[0], dtype)
        case "select_n":
            return lax.select(fragments[0] != 0, fragments[2], fragments[1])
        case "not" if dtype == np.bool_:
            return fragments[0] ^ 1
        case "floor" | "ceil":
            return cta.whole(fragments[0], upwards=eqn.primitive.name == "ceil")
        case "logistic" if dtype == F32:
            return cta.logistic(fragments[0])
        case "div" if dtype == F32:
            return cta.divide(*fragments)
    if words.is_narrow_float(source):
        fragments = [words.converted(cta, each, source, F32) for each in fragments]
    result = eqn.primitive.bind(*fragments, **eqn.params)
    if dtype == np.bool_:
        return jnp.where(result, np.int32(1), np.int32(0)) if result.dtype == np.bool_ else result
    return words.converted(cta, result, F32 if jnp.issubdtype(dtype, jnp.floating) else I32, dtype)


def _reshape(eqn: JaxprEqn, tile: Tile) -> Tile:
    return dataclasses.replace(tile, layout=Layout.of(tile.layout.places, _result(eqn).shape))


def _broadcast(eqn: JaxprEqn, tile: Tile) -> Tile:
    return tile.broadcast(eqn.params["shape"], eqn.params["broadcast_dimensions"])


def _transpose(eqn: JaxprEqn, tile: Tile) -> Tile:
    order = eqn.params["permutation"]
    numbers = tile.layout.register_numbers.reshape([2 ** axis.count(REGISTER) for axis in tile.layout.axes])
    return tile.taken(numbers.transpose(order), tile.layout.transposed(order))


def _with_axis(layout: Layout, axis: int, place: Place) -> Layout:
    return Layout(tuple((place,) * len(each) if index == axis else each for index, each in enumerate(layout.axes)))


def _parts(tile: Tile, axis: int) -> list[Tile]:
    """Its slices along an axis, which they lose."""
    tile = tile.moved(_with_axis(tile.layout, axis, REGISTER))
    numbers = tile.layout.register_numbers.reshape([2 ** each.count(REGISTER) for each in tile.layout.axes])
    rest = Layout(tile.layout.axes[:axis] + tile.layout.axes[axis + 1 :])
    return [tile.taken(each, rest) for each in np.moveaxis(numbers, axis, 0)]


def _stack(eqn: JaxprEqn, *tiles: Tile) -> Tile:
    aligned, axis = _aligned(tiles, tiles[0].layout.shape), eqn.params["axis"]
    axes, cta = aligned[0].layout.axes, tiles[0].cta
    numbers = np.arange(len(tiles) * cta.count(aligned[0].registers))
    numbers = np.moveaxis(numbers.reshape(len(tiles), *(2 ** each.count(REGISTER) for each in axes)), 0, axis)
    layout = Layout((*axes[:axis], Layout.in_registers([len(tiles)]).places, *axes[axis:]))
    return Tile(cta, layout, tiles[0].dtype, cta.take([each.registers for each in aligned], numbers.ravel().tolist()))


def _reduce(combine: Callable[[jax.Array, jax.Array], jax.Array], eqn: JaxprEqn, tile: Tile) -> Tile:
    cta, axes = tile.cta, tile.layout.axes
    is_reduced = [axis in eqn.params["axes"] for axis, places in enumerate(axes) for _ in places]

    def with_reduced(tile: Tile, change: Callable[[Place], Place]) -> Layout:
        pairs = zip(tile.layout.places, is_reduced, strict=True)
        return tile.layout.with_places(change(place) if flag else place for place, flag in pairs)

    def fold_registers(tile: Tile) -> Tile:
        numbers, registers = tile.layout.register_numbers, tile.registers
        for bit in [bit for bit, flag in enumerate(is_reduced) if flag and numbers.shape[bit] > 1][::-1]:
            halves = np.split(numbers, 2, bit)
            registers = combine(*(cta.take([registers], half.ravel().tolist()) for half in halves))
            numbers = np.arange(halves[0].size).reshape(halves[0].shape)
        layout = with_reduced(tile, lambda place: None if place == REGISTER else place)
        return dataclasses.replace(tile, layout=layout, registers=registers)

    def is_lane(place: Place) -> bool:
        return isinstance(place, int) and place < LANE_BITS

    tile = fold_registers(tile.moved(with_reduced(tile, lambda place: REGISTER if place is None else place)))
    registers = tile.registers
    for place, flag in zip(tile.layout.places, is_reduced, strict=True):
        if flag and isinstance(place, int) and is_lane(place):
            registers = combine(registers, cta.shuffle_xor(registers, 1 << place))
    tile = Tile(cta, with_reduced(tile, lambda place: None if is_lane(place) else place), tile.dtype, registers)
    tile = fold_registers(tile.moved(with_reduced(tile, lambda place: None if place is None else REGISTER)))
    kept = tuple(places for axis, places in enumerate(tile.layout.axes) if axis not in eqn.params["axes"])
    return dataclasses.replace(tile, layout=Layout(kept))


def _cumsum(eqn: JaxprEqn, tile: Tile) -> Tile:
    """Of a vector. Each step adds the sums that end twice as far back as the last step's did."""
    cta, (length,) = tile.cta, tile.layout.shape
    (first, offsets), indices, sums = tile.slots(tile.layout.places), Tile.iota(cta, tile.layout), tile.registers
    for distance in (1 << step for step in range(len(tile.layout.places))):
        earlier = cta.exchange(sums, length + distance, (first + distance, offsets), (first, offsets))
        sums = lax.select(indices.registers >= distance, sums + earlier, sums)
    return dataclasses.replace(tile, registers=sums)


_RULES: dict[str, Callable[..., PyTree]] = {
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "stack": _stack,
    "unstack": lambda eqn, tile: _parts(tile, eqn.params["axis"]),
    "reduce_max": functools.partial(_reduce, lax.max),
    "reduce_sum": functools.partial(_reduce, lax.add),
    "cumsum": _cumsum,
}
