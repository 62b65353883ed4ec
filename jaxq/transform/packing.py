"""`quantize_params`."""

import functools
from collections.abc import Callable, Iterable

import jax
from jax import lax

from jaxq.formats.format import Format, get_format
from jaxq.formats.qarray import QArray
from jaxq.formats.typing import PyTree
from jaxq.plan import Formats, Plan
from jaxq.runtime.dispatch import Target, target_for
from jaxq.training.layer import Layer
from jaxq.training.recipes import Recipe
from jaxq.training.shards import quantized_weight
from jaxq.transform.layout import as_stored, regrouped
from jaxq.transform.params import PackedParam, with_leaves
from jaxq.transform.survey import Matrices, Survey
from jaxq.transform.tracing import Traced


def plan_params(
    fn: Callable[..., PyTree], params: PyTree, *args: PyTree, format: Formats, skip: Iterable[str] | None = None
) -> Plan:
    """What `quantize_params` would do with the same arguments. Print it for a table."""
    return Survey(Traced(lambda params: fn(params, *args), params)).plan(format, skip)


def quantize_params(
    fn: Callable[..., PyTree],
    params: PyTree,
    *args: PyTree,
    format: Formats,
    act_format: str | Format | None = None,
    skip: Iterable[str] | None = None,
) -> PyTree:
    """`params`, with a `PackedParam` for each weight that `fn(params, *args)` multiplies by. `autocast(fn)` runs on it.

    Each weight is rounded as training in that format rounds it.

    Args:
        fn: It is traced, and not run.
        params: Any pytree.
        args: Examples of the other arguments.
        format: A name, a `Format`, or a mapping from patterns to either or to None, in which the first match wins.
        act_format: Quantizes each product's other operand too.
        skip: Patterns of the weights to leave. They replace the default: embeddings, heads and routers.
    """
    act_format = None if act_format is None else get_format(act_format)
    traced = Traced(lambda params: fn(params, *args), params)
    survey = Survey(traced)
    plan, packed = survey.plan(format, skip), {}
    if not plan.formats:
        raise ValueError(f"no weight of the function's first argument would be packed:\n{plan}")
    for name, own in plan.formats.items():
        weight, matrices = traced.weights[name], survey.matrices[name]
        layout = matrices.layout_of(weight.shape)
        assert layout
        q = _packed(target_for("quantize", None, weight), own, matrices, weight)
        packed[name] = PackedParam(q, layout, act_format)
    return with_leaves(params, packed)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _packed(target: Target, format: Format, matrices: Matrices, weight: jax.Array) -> QArray:
    values = regrouped(weight, as_stored(sum(matrices, ())), matrices.axes)
    quantized = functools.partial(
        quantized_weight, Layer(target, Recipe(None, format, None), transposed=False), scale=None
    )
    return lax.map(quantized, values) if matrices.stack else quantized(values)
