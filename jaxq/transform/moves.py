"""The primitives after which a weight is still the same weight."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxq.formats.dtypes import WIDE_DTYPES
from jaxq.transform.views import View

Value = jax.Array | View


def follow(eqn: JaxprEqn, args: Sequence[Value]) -> list[View] | None:
    """The results as views, or None if they need the weight's values."""
    w, *others = args
    if not isinstance(w, View) or any(isinstance(each, View) for each in others) or eqn.primitive.name not in _MOVES:
        return None
    results = _MOVES[eqn.primitive.name](eqn, w, *others)
    views = results if isinstance(results, list) else [results]
    return list(filter(None, views)) if all(views) else None


def type_of(atom: Var | Literal) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, atom.aval)


def bind(eqn: JaxprEqn, args: Sequence[jax.Array]) -> list[jax.Array]:
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def frozen(value: Value) -> Value:
    return value.through(lax.stop_gradient) if isinstance(value, View) else lax.stop_gradient(value)


def constrained(value: Value, sharding: object) -> Value:
    """As `jit` does with a sharding that it was given."""
    if not isinstance(sharding, jax.NamedSharding):
        return value
    move = jax.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint
    return value.through(lambda each: move(each, sharding)) if isinstance(value, View) else move(value, sharding)


def without_axis(w: View, axis: int) -> View:
    """It has length one."""
    return dataclasses.replace(w, layout=w.layout.transposed(a for a in range(len(w.layout.axes)) if a != axis))


def _reshape(eqn: JaxprEqn, w: View) -> View | None:
    """Also for a squeeze, and a broadcast that only adds axes of length one."""
    shape = type_of(eqn.outvars[0]).shape
    if math.prod(shape) != math.prod(w.layout.shape):
        return None
    order = eqn.params["dimensions"] if eqn.primitive.name == "reshape" else None
    return w.laid_out((w.layout.transposed(order) if order else w.layout).reshaped(shape))


def _cast(eqn: JaxprEqn, w: View) -> View | None:
    return w.cast(eqn.params["new_dtype"]) if eqn.params["new_dtype"] in WIDE_DTYPES else None


def _same(eqn: JaxprEqn, w: View) -> View:
    return w.through(lambda values: bind(eqn, [values])[0])


def _all_gather(eqn: JaxprEqn, w: View) -> View | None:
    is_plain = eqn.params["tiled"] and eqn.params["axis_index_groups"] is None
    return w.gathered(eqn.params["all_gather_dimension"], eqn.params["axis_name"]) if is_plain else None


def _slice(eqn: JaxprEqn, w: View) -> View | None:
    if set(eqn.params["strides"] or ()) - {1}:
        return None
    return _part(w, eqn.params["start_indices"], type_of(eqn.outvars[0]).shape)


def _split(eqn: JaxprEqn, w: View) -> list[View | None]:
    starts = np.zeros((len(eqn.outvars), len(w.layout.axes)), int)
    starts[1:, eqn.params["axis"]] = np.cumsum(eqn.params["sizes"])[:-1]
    return [_part(w, own, type_of(each).shape) for own, each in zip(starts.tolist(), eqn.outvars, strict=True)]


def _unstack(eqn: JaxprEqn, w: View) -> list[View | None] | None:
    axis, count = eqn.params["axis"], len(eqn.outvars)
    members = w.members(axis, count)
    return members and [without_axis(members[1](each), axis) for each in jnp.unstack(members[0])]


def _part(w: View, starts: Sequence[int | jax.Array], shape: Sequence[int]) -> View | None:
    """Only one of several equal parts, as a layer of a stack or a projection of a fused weight is."""
    for axis, (start, size, length) in enumerate(zip(starts, shape, w.layout.shape, strict=True)):
        if size == length:
            continue
        is_aligned = size == 1 or (size > 0 and length % size == 0 and isinstance(start, int) and start % size == 0)
        if not (is_aligned and (members := w.members(axis, length // size))):
            return None
        if isinstance(start, int):
            w = members[1](lax.index_in_dim(members[0], start // size, keepdims=False))
        else:  # It is clamped, as `dynamic_slice` does.
            w = members[1](lax.dynamic_index_in_dim(members[0], start, keepdims=False, allow_negative_indices=False))
    return w


_MOVES: dict[str, Callable[..., View | list[View | None] | None]] = {
    "convert_element_type": _cast,
    "transpose": lambda eqn, w: w.laid_out(w.layout.transposed(eqn.params["permutation"])),
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim"), _reshape),
    "slice": _slice,
    "dynamic_slice": lambda eqn, w, *starts: _part(w, starts, eqn.params["slice_sizes"]),
    "split": _split,
    "unstack": _unstack,
    "all_gather": _all_gather,
    "pvary": lambda eqn, w: w.varying(eqn.params["axes"]),
    "reshard": lambda eqn, w: w.resharded(eqn.params["dst_sharding"]),
    **dict.fromkeys(("sharding_constraint", "stop_gradient", "name", "copy"), _same),
}
