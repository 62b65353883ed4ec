"""Which weight gets which format. Every conversion asks `make_plan`, so they cannot disagree."""

from jaxq.plan.architectures import Stacking, expert_matrices, stack_of
from jaxq.plan.decisions import Formats, Plan, Step, make_plan
from jaxq.plan.fusion import fused_with, shared_global_scale
from jaxq.plan.weights import Weight

__all__ = [
    "Formats",
    "Plan",
    "Stacking",
    "Step",
    "Weight",
    "expert_matrices",
    "fused_with",
    "make_plan",
    "shared_global_scale",
    "stack_of",
]
