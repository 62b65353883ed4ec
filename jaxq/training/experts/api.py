"""`training.grouped_linear` and `training.moe`."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq.formats.dtypes import F32
from jaxq.formats.sharding import Names
from jaxq.formats.typing import PyTree
from jaxq.ops.experts.api import checked_tokens
from jaxq.ops.experts.reference import sort_keys
from jaxq.ops.experts.variants import ExpertVariant, get_variant
from jaxq.ops.experts.weights import Biases, Experts
from jaxq.ops.matmul.api import checked_groups
from jaxq.ops.matmul.ragged.rows import Rows
from jaxq.runtime import arguments
from jaxq.runtime.dispatch import target_for
from jaxq.runtime.gradients import varying_alike
from jaxq.runtime.groups import ends_of
from jaxq.runtime.partitioning import Axes, over_shards
from jaxq.runtime.shapes import as_rows
from jaxq.training.experts import passes
from jaxq.training.experts.exchange import Exchange
from jaxq.training.experts.passes import Projection
from jaxq.training.experts.rounding import InBf16, rounding_for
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
    """Multiplies each group of rows by its own expert's weight, for training: `jaxq.grouped_linear` on wide weights.

    The product and both of its gradient's products are rounded as the recipe says.

    Args:
        x: `[M, K]`, sorted by expert. Rows past the last group give zeros, and change no gradient.
        w: `[E, N, K]`.
        group_sizes: Integers `[E]` that add up to M or less.
        bias: `[E, N]`.
        recipe: "fp8_block", "fp8_row", one that leaves gradients unrounded, or None for bf16.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        `[M, N]`, in x's type.

    Example:
        ```python
        x, w = jnp.ones((8, 128)), jnp.ones((2, 128, 128))
        y = jaxq.training.grouped_linear(x, w, jnp.array([5, 3]))
        ```
    """
    x, w = arguments.array("x", x), arguments.array("w", w)
    sizes, projection = checked_groups(x, w, group_sizes), Projection(w, arguments.bias_for(bias, w))
    return _grouped_linear(_rounding("training.grouped_linear", recipe, backend, x, [w]), x, projection, sizes)


@functools.partial(jax.jit, static_argnums=0)
def _grouped_linear(rounding: InBf16, x: jax.Array, projection: Projection, sizes: jax.Array) -> jax.Array:
    def shard(_: Axes, *arrays: PyTree) -> jax.Array:
        x, projection, sizes = varying_alike(arrays)
        return passes.grouped_linear(rounding, x, projection, Rows.of_ends(ends_of(sizes, len(x)), len(x)))

    return over_shards(shard, "__", x=(x, ""), w=(projection, ""), group_sizes=(sizes, ""))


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
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Runs a mixture-of-experts layer for training: `jaxq.moe` on wide weights. No token is dropped.

    Each projection's product and both of its gradient's products are rounded as the recipe says. Below, there are E
    experts of I hidden units, and each token has k of them.

    Args:
        x: `[..., H]`.
        gate: `[E, I, H]`.
        up: `[E, I, H]`.
        down: `[E, H, I]`.
        ids: Each token's experts, integers `[..., k]`. -1 means no expert.
        weights: Their shares of the result, `[..., k]`. They get a gradient too.
        variant: As for `jaxq.Experts`. The recipe takes the place of its `act_format`.
        recipe: As for `grouped_linear`.
        biases: Those of gate, up and down: `[E, I]` twice, and `[E, H]`.
        axis_name: The `shard_map` axes over which both tokens and experts are split. The ids count all the experts.
        backend: "mosaic", "triton" or "xla"; by default the fastest.

    Returns:
        `[..., H]`, in x's type.

    Example:
        ```python
        x, (gate, up, down) = jnp.ones((4, 128)), jnp.ones((3, 2, 128, 128)) / 128
        weights, ids = jax.lax.top_k(jax.nn.softmax(x[:, :2]), 1)
        y = jaxq.training.moe(x, gate, up, down, ids, weights, recipe="fp8_block")
        ```
    """
    stacks = [arguments.array(*each) for each in (("gate", gate), ("up", up), ("down", down))]
    jax.eval_shape(lambda stacks, biases: Experts(*stacks, biases=biases), stacks, biases)  # It checks their shapes.
    names, (experts, *sides) = tuple(jax.tree.leaves(axis_name)), stacks[2].shape
    x, ids, weights = checked_tokens(x, (experts * lax.axis_size(names), *sides), ids, weights)
    projections = list(map(Projection, stacks, [None] * 3 if biases is None else map(jnp.asarray, biases)))
    rounding = _rounding("training.moe", recipe, backend, x, stacks)
    return _moe(rounding, get_variant(variant), names, x, projections, ids, weights)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _moe(
    rounding: InBf16,
    variant: ExpertVariant,
    manual_names: Names,
    x: jax.Array,
    projections: Sequence[Projection],
    ids: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    def shard(
        axes: Axes, x: jax.Array, projections: Sequence[Projection], ids: jax.Array, weights: jax.Array
    ) -> jax.Array:
        x, projections, ids, weights = varying_alike((x, projections, ids, weights))
        names, experts = manual_names + axes.names.get("E", ()), len(projections[0].w)

        def layer(x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
            return passes.moe(
                rounding, variant, x, projections, weights, Rows.of_keys(sort_keys(ids, experts), experts)
            )

        reached = experts * lax.axis_size(names)  # By an exchange. On other mesh axes, each device has all tokens.
        own_ids = sort_keys(as_rows(ids), reached * lax.axis_size(axes("e"))) - axes.index("e") * reached
        tokens = as_rows(x), own_ids, as_rows(weights).astype(F32)
        exchange = Exchange(rounding.target, names, *rounding.sent_formats)
        y = exchange.around(layer, experts, *tokens) if names else layer(*tokens)
        return axes.sum(y.astype(F32), "e").astype(x.dtype).reshape(x.shape)

    labels = [Projection("E__", None if each.bias is None else "E_") for each in projections]  # type: ignore[arg-type]
    return over_shards(
        shard, "*_", x=(x, "*_"), experts=(projections, labels), ids=(ids, "*_"), weights=(weights, "*_")
    )


def _rounding(
    op: str, recipe: str | Recipe | None, backend: str | None, x: jax.Array, stacks: Sequence[jax.Array]
) -> InBf16:
    known = None if recipe is None else get_recipe(recipe)
    for format in filter(None, (known.activation, known.weight) if known else ()):
        for w in stacks:
            if objection := format.cannot_pack(w.shape[-1]):
                raise ValueError(f"a weight has shape {w.shape}, but {objection}")
    return rounding_for(target_for(op, backend, x, stacks), x.dtype, known)
