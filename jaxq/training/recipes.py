"""The table of recipes."""

import dataclasses
from typing import NamedTuple

from jaxq.formats.dtypes import E8M0, F32, FP8_DTYPES
from jaxq.formats.format import FORMATS, Format, get_format

ROTATED = 32  # The length of a run that `hadamard` rotates.


class Recipe(NamedTuple):
    """How a linear layer rounds the operands of its three products: the forward one, and those of both gradients.

    Make one with `get_recipe`, which checks that the attributes fit each other.

    Attributes:
        activation: The format of x. None leaves x unrounded, to train a model whose weights alone will be packed.
        weight: The format of w.
        gradient: The format of the result's gradient. None leaves the backward pass's products unrounded.
        history: Delayed scaling: a scale comes from the largest magnitude (amax) of so many earlier steps. With 0, it
            comes from the tensor itself.
        stochastic: Whether to round the operands of the backward pass stochastically, which leaves gradients unbiased.
        hadamard: Whether to rotate those operands in runs of 32 first, which spreads outliers.
        fast_accum: As for `jaxq.linear`, in the forward product.
        reuses_weight: Whether the gradient in x multiplies the weight as the forward pass rounded it, with no rotation.
            It is for square blocks, in which a weight and its transpose round alike.
    """

    activation: Format | None
    weight: Format
    gradient: Format | None
    history: int = 0
    stochastic: bool = False
    hadamard: bool = False
    fast_accum: bool = False
    reuses_weight: bool = False

    @property
    def on_fp8_cores(self) -> bool:
        """Whether the products are in FP8. Otherwise the operands are rounded, and then multiplied in bf16."""
        return self.activation is not None and self.weight.scale_dtype == F32


def _recipe(activation: str | None, weight: str, gradient: str | None = None, history: int = 0) -> Recipe:
    return Recipe(FORMATS.get(activation or ""), FORMATS[weight], FORMATS.get(gradient or ""), history)


_RECIPES = {
    "fp8": _recipe("fp8", "fp8", "fp8"),
    "fp8_delayed": _recipe("fp8", "fp8", "fp8_e5m2", history=16),  # A stale scale needs E5M2's range.
    "fp8_row": _recipe("fp8_row", "fp8_row", "fp8_row"),
    "fp8_block": _recipe("fp8_1x128", "fp8_128x128", "fp8_1x128"),
    "mxfp8": _recipe("mxfp8", "mxfp8"),
    "mxfp4": _recipe("mxfp4", "mxfp4"),
    "nvfp4": _recipe("nvfp4", "nvfp4"),
    "nvfp4_16x16": _recipe("nvfp4", "nvfp4_16x16"),
    "nvfp4_pretraining": _recipe("nvfp4", "nvfp4_16x16", "nvfp4")._replace(
        stochastic=True, hadamard=True, reuses_weight=True
    ),
    "mxfp6": _recipe("mxfp6", "mxfp6"),
    "mxfp6_e3m2": _recipe("mxfp6_e3m2", "mxfp6_e3m2"),
    "int4_1x32": _recipe(None, "int4_1x32"),
    "int4_1x128": _recipe(None, "int4_1x128"),
}


def recipe_names() -> tuple[str, ...]:
    """Returns the names of the built-in recipes.

    Example:
        ```python
        assert "fp8_block" in jaxq.training.recipe_names()
        ```
    """
    return tuple(_RECIPES)


def get_recipe(recipe: str | Recipe, **changes: str | Format | int | None) -> Recipe:
    """Looks up a recipe, and changes any of its attributes.

    Args:
        recipe: One of `recipe_names()`, or a `Recipe`.
        **changes: New values for attributes of `Recipe`. Formats may be given by name. `stochastic` and `hadamard`
            round gradients to the activations' format, unless `gradient` names another. `activation=None` takes an FP8
            recipe off the FP8 tensor cores, and so leaves its gradients unrounded too.

    Raises:
        ValueError: If the name is unknown, or the attributes do not fit each other.

    Example:
        ```python
        recipe = jaxq.training.get_recipe("fp8", gradient="fp8_e5m2", history=64)
        ```
    """
    if not isinstance(recipe, Recipe):
        if not isinstance(recipe, str) or recipe not in _RECIPES:
            raise ValueError(f"unknown recipe {recipe!r}; use a jaxq.training.Recipe, or one of: {', '.join(_RECIPES)}")
        recipe = _RECIPES[recipe]
    if unknown := changes.keys() - Recipe._fields:
        raise TypeError(f"a recipe has no {min(unknown)!r}; it has: {', '.join(Recipe._fields)}")
    if changes.get("activation", recipe.activation) is None and recipe.activation and _has_f32_scales(recipe.weight):
        changes.setdefault("gradient", None)
    recipe = recipe._replace(**changes)  # type: ignore[arg-type]
    activation, gradient = (None if each is None else get_format(each) for each in (recipe.activation, recipe.gradient))
    weight = get_format(recipe.weight)
    if gradient is None and (recipe.stochastic or recipe.hadamard):
        gradient = activation or weight
    if gradient and recipe.stochastic and gradient.scale_dtype == E8M0:  # The other rules clip, which is a bias.
        gradient = dataclasses.replace(gradient, rule="rceil")
    recipe = recipe._replace(activation=activation, weight=weight, gradient=gradient)
    _check(recipe)
    return recipe


def _has_f32_scales(format: str | Format) -> bool:
    return get_format(format).scale_dtype == F32


def _check(recipe: Recipe) -> None:
    formats = [each for each in (recipe.activation, recipe.weight, recipe.gradient) if each]
    names = ", ".join(each.name for each in formats)
    if recipe.activation is None and recipe.history:
        raise ValueError("activation is None, but only the FP8 tensor cores gain by a history; pass history=0")
    if recipe.activation is None and recipe.gradient and any(map(_has_f32_scales, formats)):
        raise ValueError(
            f"the formats are {names}, but with f32 scales and activation=None only the weight is rounded; "
            "leave out gradient, stochastic and hadamard"
        )
    if len(set(map(_has_f32_scales, formats))) > 1:
        raise ValueError(f"the formats are {names}, but must all have f32 scales, or none of them")
    if recipe.on_fp8_cores and (recipe.gradient is None or recipe.stochastic or recipe.hadamard):
        raise ValueError(
            f"the formats are {names}, which run on the FP8 tensor cores; such a recipe needs a format for "
            "`gradient`, and takes neither `stochastic` nor `hadamard`"
        )
    if recipe.on_fp8_cores and any(each.element not in FP8_DTYPES for each in formats):
        raise ValueError(f"the formats are {names}, but with f32 scales must all be FP8")
    if recipe.reuses_weight and (recipe.gradient is None or any(each.has_wide_scales for each in formats)):
        raise ValueError(f"the formats are {names}, but reuses_weight needs a gradient's, and 8-bit scales in all")
    if not isinstance(recipe.history, int) or recipe.history < 0:
        raise ValueError(f"history is {recipe.history!r}, but must be a number of steps")
    if recipe.history and not all(each.per_tensor for each in formats):
        raise ValueError(f"the formats are {names}, but a history needs one scale for each tensor; leave it out")
