"""The kinds of expert layer, as data."""

from typing import NamedTuple

from jaxq.formats.format import ACTIVATION_FORMAT, Format, get_format


class ExpertVariant(NamedTuple):
    """What tells one model's expert layer from another's: its activation, its rounding and its routing.

    An expert computes `down(g * sigmoid(slope * g) * (u + offset))`, from `g = gate(x)` and `u = up(x)`. The defaults
    give plain SwiGLU, and `get_variant` has those of known models.

    Attributes:
        limit: None, or a bound that caps `g` from above, and clamps `u` on both sides.
        slope: That of the sigmoid.
        offset: Is added to `u`.
        act_format: None, or the format to which the input of each product is rounded.
        weighs_hidden: Whether the routing weight multiplies the input of `down`, and not its result.
        scoring: How `route` turns logits into weights: "softmax" or "sqrt_softplus".
        route_scale: What a token's routing weights add up to.

    Example:
        ```python
        clamped = jaxq.ExpertVariant(limit=7.0)
        ```
    """

    limit: float | None = None
    slope: float = 1.0
    offset: float = 0.0
    act_format: Format | None = None
    weighs_hidden: bool = False
    scoring: str = "softmax"
    route_scale: float = 1.0


VARIANTS = {
    "swiglu": ExpertVariant(),
    "deepseek_v41": ExpertVariant(
        limit=10.0, act_format=ACTIVATION_FORMAT, weighs_hidden=True, scoring="sqrt_softplus", route_scale=1.5
    ),
    "gpt_oss": ExpertVariant(limit=7.0, slope=1.702, offset=1.0),
}


def get_variant(variant: str | ExpertVariant) -> ExpertVariant:
    """Looks up "swiglu", "gpt_oss" or "deepseek_v41". An `ExpertVariant` is returned as it is.

    Example:
        ```python
        variant = jaxq.get_variant("gpt_oss")._replace(limit=9.0)
        ```
    """
    if isinstance(variant, ExpertVariant):
        return variant
    if not isinstance(variant, str) or variant not in VARIANTS:
        raise ValueError(f"unknown variant {variant!r}; use a jaxq.ExpertVariant, or one of: {', '.join(VARIANTS)}")
    return VARIANTS[variant]


def with_act_format(variant: str | ExpertVariant, act_format: str | Format | None) -> ExpertVariant:
    """None keeps the variant's own."""
    variant = get_variant(variant)
    return variant if act_format is None else variant._replace(act_format=get_format(act_format))
