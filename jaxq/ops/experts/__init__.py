"""Mixture-of-experts layers."""

from jaxq.ops.experts.api import moe, moe_slots
from jaxq.ops.experts.routing import route
from jaxq.ops.experts.variants import ExpertVariant, get_variant
from jaxq.ops.experts.weights import Experts

__all__ = ["ExpertVariant", "Experts", "get_variant", "moe", "moe_slots", "route"]
