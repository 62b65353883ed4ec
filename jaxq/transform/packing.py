"""`quantize_params`."""

import functools
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.calibration import Fitting
from jaxq.formats.format import Format, get_format
from jaxq.formats.qarray import QArray
from jaxq.formats.typing import PyTree
from jaxq.plan import Formats, Plan
from jaxq.runtime.dispatch import Target, target_for
from jaxq.training.layer import Layer
from jaxq.training.recipes import Recipe
from jaxq.training.shards import quantized_weight
from jaxq.transform.hessians import Hessians, hessians_of
from jaxq.transform.layout import as_stored, regrouped
from jaxq.transform.params import PackedParam, with_leaves
from jaxq.transform.survey import Matrices, Survey
from jaxq.transform.tracing import Traced


def plan_params(
    fn: Callable[..., PyTree], params: PyTree, *args: PyTree, format: Formats, skip: Iterable[str] | None = None
) -> Plan:
    """Tells what `quantize_params` would do with the same arguments, without quantizing anything.

    Returns:
        Each weight's format, or the reason why it stays wide. Print it for a table.

    Example:
        ```python
        def model(params, x):
            return x @ params["up"] @ params["head"]

        params = {"up": jnp.ones((32, 16)), "head": jnp.ones((16, 10))}
        print(jaxq.plan_params(model, params, jnp.ones((8, 32)), format="nvfp4"))
        ```
    """
    return Survey(Traced(fn, params, *args)).plan(format, skip)


def quantize_params(
    fn: Callable[..., PyTree],
    params: PyTree,
    *args: PyTree,
    format: Formats,
    act_format: str | Format | None = None,
    skip: Iterable[str] | None = None,
    calibration: Iterable[PyTree] | str | None = None,
) -> PyTree:
    """Packs the weights of any JAX function, for `autocast(fn)` to run on.

    It traces `fn(params, *args)` to learn along which axes each weight is multiplied. Without `calibration`, a weight
    is rounded as training in that format rounds it.

    Args:
        fn: The function. It is run only on the batches of a calibration.
        params: Any pytree.
        *args: Examples of the function's other arguments.
        format: A name, a `Format`, or a mapping from patterns to either or to None, in which the first match wins.
        act_format: Quantizes each product's activation too.
        skip: Patterns of the weights to leave. They replace the default: embeddings, heads and routers.
        calibration: Batches of typical inputs, for GPTQ: each a tuple like `args`, or else the only argument.
            "search" only searches scales, which needs no data.

    Returns:
        `params`, with a `PackedParam` in the place of each weight that is packed.

    Raises:
        ValueError: If no weight would be packed. The message says why for each.

    Example:
        ```python
        def model(params, x):
            return jax.nn.relu(x @ params["up"])

        x = jnp.ones((8, 32))
        packed = jaxq.quantize_params(model, {"up": jnp.ones((32, 16))}, x, format="nvfp4")
        y = jax.jit(jaxq.autocast(model))(packed, x)
        ```
    """
    batches = _batches(calibration)
    act_format = None if act_format is None else get_format(act_format)
    traced = Traced(fn, params, *args)
    survey = Survey(traced)
    plan = survey.plan(format, skip)
    if not plan.formats:
        raise ValueError(f"no weight of the function's first argument would be packed:\n{plan}")

    def packed_by(quantize: Callable[[str, Format, Matrices, jax.Array], QArray]) -> PyTree:
        packed = {}
        for name, own in plan.formats.items():
            weight, matrices = traced.weights[name], survey.matrices[name]
            layout = matrices.layout_of(weight.shape)
            assert layout
            packed[name] = PackedParam(quantize(name, own, matrices, weight), layout, act_format)
        return with_leaves(params, packed)

    if calibration is None:
        return packed_by(lambda _, own, matrices, w: _packed(target_for("quantize", None, w), own, matrices, w))
    with Fitting() as fitting:
        searched = packed_by(functools.partial(_fitted, fitting, None))
        if not batches:
            return searched
        hessians = hessians_of(fn, searched, batches)
        return packed_by(functools.partial(_fitted, fitting, hessians))


def _batches(calibration: Iterable[PyTree] | str | None) -> list[tuple[PyTree, ...]]:
    if calibration is None or (isinstance(calibration, str) and calibration == "search"):
        return []
    if isinstance(calibration, str | Mapping | jax.Array | np.ndarray) or not (batches := list(calibration)):
        raise ValueError("calibration must be 'search', or a list of at least one batch of the function's inputs")
    return [each if isinstance(each, tuple) else (each,) for each in batches]


def _fitted(
    fitting: Fitting, hessians: Hessians | None, name: str, format: Format, matrices: Matrices, weight: jax.Array
) -> QArray:
    stack = regrouped(jnp.asarray(weight), as_stored(sum(matrices, ())), [*matrices])
    members = [
        fitting.fit(name, each, format, hessian=hessians.of(name, number, each.shape[1]) if hessians else None)
        for number, each in enumerate(stack)
    ]
    return jax.tree.map(lambda *parts: jnp.stack(parts), *members) if matrices.stack else members[0]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _packed(target: Target, format: Format, matrices: Matrices, weight: jax.Array) -> QArray:
    values = regrouped(weight, as_stored(sum(matrices, ())), matrices.axes)
    quantized = functools.partial(
        quantized_weight, Layer(target, Recipe(None, format, None), transposed=False), scale=None
    )
    return lax.map(quantized, values) if matrices.stack else quantized(values)
