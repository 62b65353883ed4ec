"""`spend_bits`."""

import math
import re
from collections.abc import Mapping

from jaxq.formats.format import Format, get_format
from jaxq.plan import Plan, Step, fused_with


def spend_bits(plan: Plan, damage: Mapping[str, float], bits: float, wider: str | Format = "fp8_row") -> Plan:
    """Moves the weights that suffer most for their size to a wider format, as far as a budget of bits allows.

    Projections that engines fuse move together, and so do the experts of a layer.

    Args:
        plan: One in which all weights have their narrow format.
        damage: What rounding costs, by the name of each weight that may move.
        bits: The most bits that the quantized weights may take for each value, on average. Scales count.
        wider: The format to move to.

    Returns:
        A new plan.

    Raises:
        ValueError: If the narrow formats alone exceed the budget.

    Example:
        ```python
        plan = jaxq.plan_weights({"a.weight": jnp.ones((64, 64)), "b.weight": jnp.ones((64, 64))}, "nvfp4")
        plan = jaxq.calibration.spend_bits(plan, {"a.weight": 0.1, "b.weight": 0.5}, bits=7)
        assert [each.name for each in plan.formats.values()] == ["nvfp4", "fp8_row"]
        ```
    """
    narrow = [plan[name] for name in plan.formats]
    count, least = sum(math.prod(step.weight.shape) for step in narrow), sum(step.nbytes for step in narrow)
    if not count:
        return plan
    if not (spare := bits * count / 8 - least) >= 0:
        raise ValueError(f"bits is {bits}, but the narrow formats already take {8 * least / count:.3f}; give more")
    widened = {step.weight.name: Step(step.weight, get_format(wider)) for step in narrow if step.weight.name in damage}
    groups: dict[str, list[str]] = {}
    for name in widened:
        groups.setdefault(_group_of(name, widened), []).append(name)
    costs = {key: sum(widened[name].nbytes - plan[name].nbytes for name in names) for key, names in groups.items()}
    worth = {key: sum(damage[name] for name in groups[key]) / cost for key, cost in costs.items() if cost > 0}
    steps = dict(plan)
    for key in sorted(worth, key=worth.__getitem__, reverse=True):
        if costs[key] <= spare:
            spare -= costs[key]
            steps |= {name: widened[name] for name in groups[key]}
    return Plan(steps.values())


def _group_of(name: str, steps: Mapping[str, Step]) -> str:
    experts = re.match(r".*\bexperts(?=\.)", name)
    return experts[0] if experts else fused_with(name, steps)[0]
