"""`autocast`."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

import jax
import numpy as np

from jaxq.formats.typing import PyTree
from jaxq.plan import Plan
from jaxq.runtime.dispatch import listener
from jaxq.runtime.explain import Outcome
from jaxq.training import Recipe, get_recipe, linear
from jaxq.transform import ragged, variables
from jaxq.transform.params import is_packed, view_of
from jaxq.transform.products import Contraction, in_recipe, on_packed
from jaxq.transform.sharing import Casts
from jaxq.transform.survey import Survey
from jaxq.transform.tracing import Traced
from jaxq.transform.views import PackedView, View, WideView

Args = ParamSpec("Args")
Result = TypeVar("Result")


def autocast(
    fn: Callable[Concatenate[PyTree, Args], Result],
    recipe: str | Recipe | None = None,
    *,
    skip: Iterable[str] | None = None,
    backend: str | None = None,
) -> Callable[Concatenate[PyTree, Args], Result]:
    """Converts a JAX function without editing it, so that its weights' products train in a recipe or run packed.

    Each product of an activation with a weight of the first argument is converted, inside `jit`, `scan` and the like
    too. Each call of the result traces `fn`, so use it under `jax.jit`. `explain` tells what is converted, and why the
    rest is not.

    Args:
        fn: Any `fn(params, ...)` that `jax.jit` could trace, such as Linen's `model.apply`.
        recipe: A name or a `Recipe` without a history or stochastic rounding, for the weights that are not packed. None
            leaves them as they are, for params from `quantize_params`.
        skip: Patterns of the weights to leave. They replace the default: embeddings, heads and routers.
        backend: "xla", "triton" or "mosaic"; by default the fastest.

    Returns:
        A function with the same arguments and results.

    Example:
        ```python
        def loss(params, x):
            return jax.nn.relu(x @ params["up"]).mean()

        params, x = {"up": jnp.ones((32, 16))}, jnp.ones((8, 32))
        gradients = jax.jit(jax.grad(jaxq.autocast(loss, "fp8")))(params, x)
        ```
    """
    products = Products(None if recipe is None else stateless(recipe), backend)
    if recipe is None and skip is not None:
        raise ValueError("skip leaves weights out of a recipe; pass a recipe, or give skip to quantize_params")
    patterns = skip if skip is None or isinstance(skip, str) else list(skip)

    @functools.wraps(fn, updated=())
    def converted(params: PyTree, /, *args: Args.args, **kwargs: Args.kwargs) -> Result:
        def call(params: PyTree, kwargs: dict[str, PyTree], *args: PyTree) -> PyTree:
            return variables.with_updates(lambda params: fn(params, *args, **kwargs), params)

        traced = Traced(call, params, kwargs, *args)
        survey = Survey(traced)
        plan = survey.plan(products.recipe.weight if products.recipe else {}, patterns)
        plan = ragged.within_reach(plan, survey.experts, products.recipe)
        followed = {name for name, weight in traced.weights.items() if is_packed(weight) or plan[name].format}
        if listener.value is not None:
            for outcome in _outcomes(traced, survey, plan, products.recipe):
                listener.value(outcome)
        elif not followed & survey.matrices.keys():
            cure = "jaxq.explain tells why" if recipe else "pass a recipe, or params from jaxq.quantize_params"
            warnings.warn(f"autocast converts no product of this function; {cure}", stacklevel=2)
        casts = Casts(products.recipe, backend) if products.recipe and products.recipe.on_fp8_cores else None
        result, updates = traced.run(dataclasses.replace(products, casts=casts), traced.weights, followed=followed)
        variables.update(params, updates)
        return result

    return converted


@dataclasses.dataclass(frozen=True)
class Products:
    """The `Handler` that computes. A state or a key is for a function that has only one product."""

    recipe: Recipe | None
    backend: str | None
    state: jax.Ref | None = None
    key: jax.Array | None = None
    casts: Casts | None = None

    def multiply(self, x: jax.Array, w: View, contraction: Contraction, dtype: np.dtype) -> jax.Array | None:
        if contraction.sizes is not None:
            return ragged.multiply(x, w, contraction, dtype, self.recipe, self.backend)
        if isinstance(w, PackedView):
            return on_packed(x, w, contraction, dtype, self.backend)
        assert isinstance(w, WideView)
        if self.recipe is None:
            return None
        product = functools.partial(linear, recipe=self.recipe, state=self.state, key=self.key, backend=self.backend)
        return in_recipe(x, w, contraction, dtype, product, self.casts)

    def reached(self, w: View, what: str) -> None:
        if isinstance(w, PackedView) and "product" in what:
            warnings.warn(f"{w.name} is decoded, which is slow, since it reaches {what}", stacklevel=1)


def stateless(recipe: str | Recipe) -> Recipe:
    recipe = get_recipe(recipe)
    if recipe.history or recipe.stochastic:
        need, instead = ("a history", "'fp8'") if recipe.history else ("a key", "the recipe without `stochastic`")
        raise ValueError(
            f"the recipe needs {need} for each layer, which the function has no place for; "
            f"use {instead}, jaxq.nnx.train_model, or jaxq.training.linear"
        )
    return recipe


def _outcomes(traced: Traced, survey: Survey, plan: Plan, recipe: Recipe | None) -> Iterator[Outcome]:
    for name, step in plan.items():
        if is_packed(weight := traced.weights[name]):
            view, readers = view_of(name, weight), dict.fromkeys(survey.readers.get(name, ()))
            assert isinstance(view, PackedView)
            yield Outcome(name, view.source.format.name, f"decoded for {', '.join(readers)}" if readers else None)
        elif step.format:
            yield Outcome(name, step.format.name, None)
        else:
            yield Outcome(name, None, step.reason if recipe or step.weight.obstacle else "there is no recipe")
