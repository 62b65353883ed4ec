"""Converts any JAX function, by tracing it and following its weights to their products."""

from jaxq.transform.autocast import autocast
from jaxq.transform.contractions import dot_general, einsum
from jaxq.transform.packing import plan_params, quantize_params
from jaxq.transform.params import PackedParam, merge_packed, split_packed

__all__ = [
    "PackedParam",
    "autocast",
    "dot_general",
    "einsum",
    "merge_packed",
    "plan_params",
    "quantize_params",
    "split_packed",
]
