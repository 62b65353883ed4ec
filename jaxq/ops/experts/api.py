"""`moe` and `moe_slots`."""

import copy
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxq.formats.dtypes import F32
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.sharding import units_of
from jaxq.formats.typing import PyTree
from jaxq.ops.experts import reference
from jaxq.ops.experts.gradient import smooth_moe
from jaxq.ops.experts.reference import Sorted, sort_keys, unsort
from jaxq.ops.experts.weights import Experts
from jaxq.ops.matmul import reference as matmul
from jaxq.ops.quantize.api import dequantize
from jaxq.runtime import arguments
from jaxq.runtime.dispatch import Target, target_for
from jaxq.runtime.gradients import straight_through
from jaxq.runtime.partitioning import Axes, over_shards
from jaxq.runtime.shapes import as_rows


def moe(x: ArrayLike, experts: Experts, ids: ArrayLike, weights: ArrayLike, *, backend: str | None = None) -> jax.Array:
    """Runs a mixture-of-experts layer: each token goes through its k experts, and their results are weighted and added.

    Each product's result is rounded to x's type. A token's parts are added in f32 by ascending id, and the shared
    expert's last. The gradient is that of the same layer without any rounding.

    Args:
        x: `[..., H]`.
        experts: The layer's weights.
        ids: Each token's experts, integers `[..., k]`, as from `route`. -1 means no expert, and so does any other id
            that is out of range if the ids are traced.
        weights: Their shares of the result, `[..., k]`.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        `[..., H]`, in x's type.

    Example:
        ```python
        gate, up, down = (jaxq.quantize(w, "mxfp4") for w in jnp.ones((3, 4, 32, 32)))
        x, router = jnp.ones((2, 32)), jnp.eye(4, 32)
        y = jaxq.moe(x, jaxq.Experts(gate, up, down), *jaxq.route(x, router, top_k=2))
        ```
    """
    x, ids, weights = _checked(x, experts, ids, weights)
    return _over_shards(_moe, "*_", target_for("moe", backend, x, experts), experts, x, ids, weights)


def moe_slots(
    x: ArrayLike, experts: Experts, ids: ArrayLike, weights: ArrayLike, *, backend: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """Runs `moe` up to its sum, for a layer that you split between devices yourself.

    A slot is one of a token's k choices of expert. The arguments are `moe`'s. The shared expert is left out, and there
    is no gradient.

    Returns:
        Each slot's input to `down`, `[..., k, I]`, and its weighted result in f32, `[..., k, H]`. A slot with no expert
        has zeros.

    Example:
        ```python
        experts, ids = jaxq.Experts(*jnp.ones((3, 4, 32, 32))), jnp.array([[0, 3]])
        hidden, parts = jaxq.moe_slots(jnp.ones((1, 32)), experts, ids, jnp.array([[0.75, 0.25]]))
        ```
    """
    x, ids, weights = _checked(x, experts, ids, weights)
    return _over_shards(
        _moe_slots, ("*_i", "*__"), target_for("moe_slots", backend, x, experts), experts, x, ids, weights
    )


def _checked(
    x: ArrayLike, experts: Experts, ids: ArrayLike, weights: ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array]:
    if not isinstance(experts, Experts):
        raise TypeError(f"experts is a {type(experts).__name__}; pass jaxq.Experts(gate, up, down)")
    experts.check()
    return checked_tokens(x, experts.down.shape, ids, weights)


def checked_tokens(
    x: ArrayLike, down_shape: Sequence[int], ids: ArrayLike, weights: ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array]:
    count, hidden, _ = down_shape
    x, ids = arguments.array("x", x), arguments.integers("ids", ids, -1, count - 1)
    if x.shape[-1] != hidden or ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(f"x has shape {x.shape} and ids {ids.shape}, but they must be [..., {hidden}] and [..., k]")
    return x, ids, arguments.shaped("weights", arguments.array("weights", weights), ids.shape, "that of ids")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _over_shards(
    body: Callable[..., PyTree],
    results: PyTree,
    target: Target,
    experts: Experts,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
) -> PyTree:
    def labels(layer: Experts, e: str, i: str) -> Experts:
        shared = "" if layer.shared is None else labels(layer.shared, "_", "j")
        return Experts.tree_unflatten(layer.variant, (f"{e}_{i}_", f"{e}_{i}", f"{e}_{i}", f"{e}_", shared))

    layer, shard = (experts, labels(experts, "e", "i")), functools.partial(body, target)
    return over_shards(shard, results, target, experts=layer, x=(x, "*_"), ids=(ids, "*_"), weights=(weights, "*_"))


def _moe(target: Target, axes: Axes, experts: Experts, *tokens: jax.Array) -> jax.Array:
    x, ids, weights = map(as_rows, tokens)
    own, own_ids = _share(axes, experts, "i"), _own_ids(axes, experts, ids)
    slots, _, parts = _through(target, own, x, own_ids, weights, F32 if axes("ei") else x.dtype)
    positions, keys, smooth = slots.positions, None, axes.sum(smooth_moe(target, own, x, own_ids, weights), "ei")
    if axes("ei"):
        parts = axes.sum(unsort(parts, positions), "ei").reshape(ids.size, x.shape[1])
        positions = jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape)
        keys = sort_keys(ids, count := len(experts) * lax.axis_size(axes("e")))
        keys = jnp.where(keys < count, keys, -1)
    extra = None
    if experts.shared is not None:
        shared = _share(axes, experts.shared, "j")
        extra = axes.sum(_through(target, shared, x, *_everyone(x), F32 if axes("j") else x.dtype)[2], "j")
        smooth += axes.sum(smooth_moe(target, shared, x, *_everyone(x)), "j")
    factors = None if experts.variant.weighs_hidden else lax.stop_gradient(weights)
    y = target.beside_a_product().run(reference.combine, parts, positions, keys, factors, extra, dtype=x.dtype)
    return straight_through(y, smooth).reshape(tokens[0].shape)


def _moe_slots(target: Target, axes: Axes, experts: Experts, *tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, ids, weights = map(as_rows, tokens)
    slots, hidden, parts = _through(target, _share(axes, experts, "i"), x, _own_ids(axes, experts, ids), weights, F32)
    hidden = dequantize(hidden, x.dtype) if isinstance(hidden, QArray) else hidden
    parts = parts if experts.variant.weighs_hidden else parts * slots.weights
    positions = slots.positions.reshape(tokens[1].shape)
    return axes.sum(unsort(hidden, positions), "e"), axes.sum(unsort(parts, positions), "ei")


def _share(axes: Axes, experts: Experts, label: str) -> Experts:
    """This device's part of the hidden axis, which has that label."""
    axes.keep_blocks("down", experts.down.shape, f"__{label}", units_of(experts.variant.act_format))
    share = copy.copy(experts)
    share.down_bias = axes.once(experts.down_bias, label)
    return share


def _own_ids(axes: Axes, experts: Experts, ids: jax.Array) -> jax.Array:
    """Counted from this device's first expert, so that the others' are out of range."""
    if not axes("e"):
        return ids
    return sort_keys(ids, len(experts) * lax.axis_size(axes("e"))) - axes.index("e") * len(experts)


def _through(
    target: Target, experts: Experts, x: jax.Array, ids: jax.Array, weights: jax.Array, dtype: np.dtype
) -> tuple[Sorted, Operand, jax.Array]:
    """The sorted slots, and their input to `down` and its result. They have no gradient."""
    experts, x, weights = lax.stop_gradient((experts, x, weights))
    variant, others = experts.variant, target.beside_a_product()

    def operand(arrays: list[jax.Array]) -> Operand:
        return (
            QArray(arrays[0], arrays[1], None, variant.act_format) if variant.act_format and arrays[1:] else arrays[0]
        )

    def product(rows: Operand, w: Operand, bias: jax.Array | None, dtype: np.dtype) -> jax.Array:
        return target.run(matmul.linear, rows, w, bias, slots.groups, out_dtype=dtype, fast_accum=False)

    slots = others.run(reference.sort_slots, x, ids, weights, experts=len(experts), format=variant.act_format)
    gate_up = product(operand(slots.rows), experts.gate_up, experts.gate_up_bias, x.dtype)
    hidden = operand(
        others.run(reference.activate, gate_up, slots.weights if variant.weighs_hidden else None, variant=variant)
    )
    return slots, hidden, product(hidden, experts.down, experts.down_bias, dtype)


def _everyone(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The ids and weights of a shared expert. Its sorted rows are then in the tokens' order."""
    return jnp.zeros((len(x), 1), jnp.int32), jnp.ones((len(x), 1), F32)
