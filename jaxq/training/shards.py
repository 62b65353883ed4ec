"""The passes over each device's shard: their labels, and the sums between devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats.dtypes import BF16, F32
from jaxq.formats.format import Format
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.sharding import names_of, spec_of
from jaxq.formats.typing import PyTree
from jaxq.runtime.padding import cleared
from jaxq.runtime.partitioning import Axes, over_shards, shared_maximum
from jaxq.runtime.shapes import as_rows
from jaxq.training import emulated, fp8
from jaxq.training.casts import cast_weight
from jaxq.training.layer import Layer
from jaxq.training.recipes import Recipe
from jaxq.training.rounded import Rounded, labelled
from jaxq.training.saved import Saved, from_parts, labels_of_parts, parts_of


@functools.partial(jax.jit, static_argnums=0)
def quantized_weight(whole: Layer, w: jax.Array, scale: jax.Array | None) -> QArray:
    format, on_fp8_cores = whole.recipe.weight, whole.recipe.on_fp8_cores

    def shard(axes: Axes, w: jax.Array, scale: jax.Array | None) -> PyTree:
        layer = whole.on(axes)
        layer.keep_blocks("w", w.shape, layer.w_labels)
        if on_fp8_cores:
            return parts_of(cast_weight(layer, w, (format, None), scale)[0])
        return parts_of(emulated.quantized_weight(layer, w))

    results = labels_of_parts(format, "NK")
    codes, scales, global_scale = over_shards(shard, results, whole.target, w=(w, whole.w_labels), scales=(scale, ""))
    return QArray(codes, scales, global_scale, format, BF16 if on_fp8_cores else w.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def forward(
    whole: Layer,
    wants: tuple[bool, bool],
    x: jax.Array | Rounded,
    w: jax.Array,
    bias: jax.Array | None,
    given: list[jax.Array | None],
) -> tuple[jax.Array, Saved]:
    def shard(
        axes: Axes, x: jax.Array | Rounded, w: jax.Array, bias: jax.Array | None, given: list[jax.Array | None]
    ) -> tuple[jax.Array, Saved]:
        layer, bias = whole.on(axes), axes.once(bias, "k")
        rows = x.matrices[0] if isinstance(x, Rounded) else as_rows(x)
        layer.keep_blocks("w", w.shape, layer.w_labels)
        layer.keep_blocks("x", x.shape, "*k")
        amaxes: list[jax.Array | None] = [None]
        saved_x: Operand | None
        if isinstance(rows, QArray) or layer.recipe.on_fp8_cores:
            y, saved_x, saved_w, amaxes = fp8.forward(layer, wants, rows, w, bias, given, x.dtype)
        else:
            y, saved_x, saved_w = emulated.forward(layer, rows, w, bias)
        saved = Saved(
            parts_of(saved_x if wants[1] else None),
            parts_of(saved_w if wants[0] else None),
            None if amaxes[0] is None else shared_maximum(jnp.array(amaxes), layer.split("#nk")),
        )
        return layer.total(y, "k", x.dtype).reshape(*x.shape[:-1], y.shape[1]), saved

    return over_shards(
        shard,
        ("*n", _saved_labels(whole.recipe, has_x=wants[1], has_w=wants[0])),
        whole.target,
        x=labelled(x, "k"),
        w=(w, whole.w_labels),
        bias=(None if bias is None else _gathered_bias(bias, x.codes if isinstance(x, Rounded) else x), "n"),
        scales=(given, ""),
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def backward(
    whole: Layer,
    w_dtype: np.dtype,
    saved: Saved,
    g: jax.Array | Rounded,
    given: list[jax.Array | None],
    key: jax.Array | None,
) -> tuple[jax.Array | None, jax.Array | None, jax.Array, jax.Array | None]:
    """A g that is rounded already gives no gradient for a bias."""
    (x_format, x_labels), (w_format, w_labels) = _saved_layouts(whole.recipe)
    # Under vmap, XLA's simplifier goes in circles on a constant vector. A matrix has a barrier already.
    if len(g.shape) == 1:
        g = jax.lax.optimization_barrier(g)

    def shard(
        axes: Axes, saved: Saved, g: jax.Array | Rounded, given: list[jax.Array | None], key: jax.Array | None
    ) -> tuple[jax.Array | None, ...]:
        layer, amax = whole.on(axes), None
        x, w = from_parts(saved.x, x_format), from_parts(saved.w, w_format)
        any_x = x or (saved.x and saved.x[0])
        # Here too, since XLA may split the two passes differently.
        layer.keep_blocks("the result", g.shape, "*n")
        for name, operand, labels in (("x", any_x, x_labels), ("w", w, w_labels)):
            if operand is not None:
                layer.keep_blocks(name, operand.shape, labels)
        if isinstance(g, Rounded):
            dx, dw = fp8.products(layer, (g.dtype, w_dtype), g.matrices, x, w)
        elif layer.recipe.on_fp8_cores:
            dx, dw, amax = fp8.backward(layer, w_dtype, as_rows(g), x, w, given[2])
        else:
            dx, dw = emulated.backward(layer, w_dtype, cleared(as_rows(g), layer.target.extent), any_x, w, key)
        return (
            None if dx is None else layer.total(dx, "n", g.dtype).reshape(*g.shape[:-1], dx.shape[1]),
            None if dw is None else axes.sum_rows_and_scatter(dw, layer.w_labels).astype(w_dtype),
            None if isinstance(g, Rounded) else axes.sum(cleared(as_rows(g), layer.target.extent).sum(0, F32), "*"),
            None if amax is None else jnp.append(saved.amaxes, shared_maximum(amax, layer.split("#n"))),
        )

    return over_shards(
        shard,
        ("*k", whole.w_labels, "n", ""),
        whole.target,
        saved=(saved, _saved_labels(whole.recipe, has_x=saved.x is not None, has_w=saved.w is not None)),
        g=labelled(g, "n"),
        scales=(given, ""),
        key=(key, ""),
    )


def _saved_layouts(recipe: Recipe) -> tuple[tuple[Format | None, str], tuple[Format, str]]:
    """The format and labels of x and of w. Under FSDP each device keeps only its own part of w."""
    if not recipe.on_fp8_cores:
        return (recipe.activation, "#k"), (recipe.weight, "NK")
    x_format, w_format = fp8.saved_formats(recipe)
    return (x_format, "k#"), (w_format, "KN")


def _saved_labels(recipe: Recipe, *, has_x: bool, has_w: bool) -> Saved:
    x, w = _saved_layouts(recipe)
    return Saved(labels_of_parts(*x) if has_x else "", labels_of_parts(*w) if has_w else "", "")


def _gathered_bias(bias: jax.Array, x: jax.Array) -> jax.Array:
    """FSDP may store a bias in parts too, whichever way w is split."""
    sharding, rows = jax.typeof(bias).sharding, sum(names_of(jax.typeof(x).sharding.spec, x.ndim)[:-1], ())
    (names,) = names_of(sharding.spec, 1)
    kept = tuple(each for each in names if each not in rows)
    return bias if kept == names else jax.sharding.reshard(bias, sharding.update(spec=spec_of([kept])))
