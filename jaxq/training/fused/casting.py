"""Casts what a producer makes, on each device's shard."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxq.formats import scales
from jaxq.formats.format import Format
from jaxq.formats.minifloat import widen
from jaxq.formats.typing import PyTree
from jaxq.ops.quantize.reference import Producer
from jaxq.runtime.partitioning import Axes, over_shards
from jaxq.runtime.shapes import as_rows
from jaxq.training.casts import cast_produced
from jaxq.training.fp8 import saved_formats
from jaxq.training.layer import Layer
from jaxq.training.rounded import Rounded, SharedInput
from jaxq.training.saved import SAVED_NAMES, parts_of


def shared_input(
    layer: Layer, values: jax.Array, producer: Producer, operands: Sequence[jax.Array], peaks: jax.Array | None = None
) -> SharedInput:
    """`values` are what the producer makes, and are not read. `peaks` are None, or the bits of each row's amax."""
    if not layer.recipe.on_fp8_cores:
        return SharedInput(values, None, layer.recipe)
    of_rows = _peaks(producer, operands) if peaks is None else [peaks]
    rounded = lax.stop_gradient(_rounded_input(layer, producer, values.dtype, list(operands), of_rows))
    # Named here and not by each layer, or a scan would keep it once for each.
    transpose = jax.tree.map(functools.partial(checkpoint_name, name=SAVED_NAMES[0]), rounded.transpose)
    return SharedInput(values, dataclasses.replace(rounded, transpose=transpose), layer.recipe)


def rounded_gradients(layer: Layer, producer: Producer, operands: Sequence[jax.Array]) -> list[Rounded]:
    assert layer.recipe.gradient
    formats, peaks = (layer.recipe.gradient,) * 2, _peaks(producer, operands)
    return _cast(layer, producer, "n", formats, operands[0].dtype, True, list(operands), peaks)


@functools.partial(jax.jit, static_argnums=0)
def _peaks(producer: Producer, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """XLA does this as fast as a kernel, and can join it to what makes the operands. It drops it if it is not read."""
    return [scales.amax(each, (-1,)) for each in producer(*map(widen, lax.stop_gradient(operands)))]


def _cast_input(
    layer: Layer, producer: Producer, dtype: np.dtype, *arrays: PyTree, is_one_pass: bool = False
) -> Rounded:
    assert layer.recipe.activation
    formats = layer.recipe.activation, saved_formats(layer.recipe)[0]
    return _cast(layer, producer, "k", formats, dtype, is_one_pass, *lax.stop_gradient(arrays))[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _rounded_input(
    layer: Layer, producer: Producer, dtype: np.dtype, operands: list[jax.Array], peaks: list[jax.Array]
) -> Rounded:
    """Only a backward pass reads the transpose, so it shares the pass only if the operands are differentiated."""
    return _cast_input(layer, producer, dtype, operands, peaks)


@_rounded_input.defjvp
def _(layer: Layer, producer: Producer, dtype: np.dtype, primals: PyTree, _tangents: PyTree) -> tuple[Rounded, Rounded]:
    rounded = _cast_input(layer, producer, dtype, *primals, is_one_pass=True)
    return rounded, jax.tree.map(jax.numpy.zeros_like, rounded)


@functools.partial(jax.jit, static_argnums=range(6))
def _cast(
    whole: Layer,
    producer: Producer,
    columns: str,
    formats: tuple[Format, Format],
    dtype: np.dtype,
    is_one_pass: bool,
    operands: list[jax.Array],
    peaks: list[jax.Array],
) -> list[Rounded]:
    """Each operand has the first one's shape, or one value for each of its rows, [..., 1], or columns, [N]."""

    def shard(axes: Axes, operands: list[jax.Array], peaks: list[jax.Array]) -> list[Rounded]:
        layer, shape, matrices = whole.on(axes), operands[0].shape, list(map(as_rows, operands))
        layer.keep_blocks("x" if columns == "k" else "the result", shape, f"*{columns}")
        casts = cast_produced(layer, producer, matrices, f"#{columns}", formats, peaks, is_one_pass=is_one_pass)
        return [Rounded(q.codes.reshape(shape), q.scales, parts_of(t), formats, dtype) for q, t in casts if q]

    x = operands[0]
    labels = [f"*{columns}" if each.shape == x.shape else columns if each.ndim < x.ndim else "*_" for each in operands]
    results = [Rounded.labels(columns, formats, dtype)] * len(peaks)
    return over_shards(shard, results, whole.target, x=(operands, labels), peaks=(peaks, "*_"))
