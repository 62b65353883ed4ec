"""`training.grouped_linear` and `training.moe`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxq.formats.dtypes import F32
from jaxq.ops.experts.api import checked_tokens
from jaxq.ops.experts.gradient import smooth_gated
from jaxq.ops.experts.variants import ExpertVariant, get_variant
from jaxq.ops.experts.weights import Biases, Experts
from jaxq.ops.matmul.api import checked_groups
from jaxq.runtime import arguments
from jaxq.runtime.dispatch import target_for
from jaxq.runtime.shapes import as_rows
from jaxq.training.experts.products import Projection, project
from jaxq.training.experts.rounding import InBf16, rounding_for
from jaxq.training.experts.rows import Rows
from jaxq.training.gradient import varying_alike
from jaxq.training.recipes import Recipe, get_recipe


def grouped_linear(
    x: ArrayLike,
    w: ArrayLike,
    group_sizes: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    recipe: str | Recipe | None = "fp8_block",
    backend: str | None = None,
) -> jax.Array:
    """`jaxq.grouped_linear` in x's type, with three products rounded as the recipe says.

    Args:
        x: [M, K], sorted by expert. Rows past the last group give zeros, and change no gradient.
        w: [E, N, K].
        group_sizes: [E] integers that add up to M or less.
        bias: [E, N].
        recipe: "fp8_block", "fp8_row", one that leaves gradients unrounded, or None for bf16.
        backend: "mosaic", "triton" or "xla"; by default the fastest.
    """
    x, w = arguments.array("x", x), arguments.array("w", w)
    sizes, projection = checked_groups(x, w, group_sizes), Projection(w, arguments.bias_for(bias, w))
    return _grouped_linear(_rounding("training.grouped_linear", recipe, backend, x, [w]), x, projection, sizes)


@functools.partial(jax.jit, static_argnums=0)
def _grouped_linear(rounding: InBf16, x: jax.Array, projection: Projection, sizes: jax.Array) -> jax.Array:
    x, projection, sizes = varying_alike((x, projection, sizes))
    ends = jnp.cumsum(jnp.clip(sizes.astype(jnp.int32), 0, len(x)), dtype=jnp.int32)
    ids = jnp.searchsorted(ends, jnp.arange(len(x), dtype=jnp.int32), "right")
    rows = Rows.of(ids[:, None], len(sizes))
    return rows.to_slots(*project(rounding, rows.from_tokens(x), [projection], rows))[:, 0]


def moe(
    x: ArrayLike,
    gate: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    ids: ArrayLike,
    weights: ArrayLike,
    *,
    variant: str | ExpertVariant = "swiglu",
    recipe: str | Recipe | None = "fp8_block",
    biases: Biases | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`jaxq.moe` on wide weights, with all nine products rounded as the recipe says. No token is dropped.

    Args:
        x: [..., H].
        gate: [E, I, H].
        up: The same.
        down: [E, H, I].
        ids: Integers [..., k]. -1 means no expert.
        weights: [..., k]. They get a gradient too.
        variant: As for `Experts`. The recipe takes the place of its `act_format`.
        recipe: As for `grouped_linear`.
        biases: Those of gate, up and down: [E, I] twice and [E, H].
        backend: "mosaic", "triton" or "xla"; by default the fastest.
    """
    stacks = [arguments.array(*each) for each in (("gate", gate), ("up", up), ("down", down))]
    jax.eval_shape(lambda stacks, biases: Experts(*stacks, biases=biases), stacks, biases)  # It checks their shapes.
    x, ids, weights = checked_tokens(x, stacks[2].shape, ids, weights)
    projections = list(map(Projection, stacks, [None] * 3 if biases is None else map(jnp.asarray, biases)))
    rounding = _rounding("training.moe", recipe, backend, x, stacks)
    return _moe(rounding, get_variant(variant), x, projections, ids, weights)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _moe(
    rounding: InBf16,
    variant: ExpertVariant,
    x: jax.Array,
    projections: Sequence[Projection],
    ids: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    x, projections, ids, weights = varying_alike((x, projections, ids, weights))
    rows = Rows.of(as_rows(ids), len(projections[0].w))
    factors = rows.from_slots(weights.astype(F32))

    # Checkpoints, so that what lies between the products is not kept in f32.
    @jax.checkpoint
    def activate(gate: jax.Array, up: jax.Array, factors: jax.Array) -> jax.Array:
        return smooth_gated(gate, up, factors if variant.weighs_hidden else None, variant).astype(x.dtype)

    @jax.checkpoint
    def combine(parts: jax.Array, factors: jax.Array) -> jax.Array:
        weighted = parts.astype(F32) if variant.weighs_hidden else parts.astype(F32) * factors
        return rows.to_slots(weighted).sum(1).astype(x.dtype)

    hidden = activate(*project(rounding, rows.from_tokens(as_rows(x)), projections[:2], rows), factors)
    return combine(*project(rounding, hidden, projections[2:], rows), factors).reshape(x.shape)


def _rounding(
    op: str, recipe: str | Recipe | None, backend: str | None, x: jax.Array, stacks: Sequence[jax.Array]
) -> InBf16:
    known = None if recipe is None else get_recipe(recipe)
    for format in filter(None, (known.activation, known.weight) if known else ()):
        for w in stacks:
            if objection := format.cannot_pack(w.shape[-1]):
                raise ValueError(f"a weight has shape {w.shape}, but {objection}")
    return rounding_for(target_for(op, backend, x, stacks), known)
