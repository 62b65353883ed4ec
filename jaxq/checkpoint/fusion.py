"""Projections that engines fuse into one product. They keep a single NVFP4 global scale for it, so files must too."""

import dataclasses
from collections.abc import Container, Mapping

import jax.numpy as jnp
import numpy as np

from jaxq.formats.dtypes import F32
from jaxq.formats.qarray import QArray

_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa"))


def fused_with(name: str, names: Container[str]) -> list[str]:
    """The weights among `names` that are fused with this tensor, itself included."""
    projection = name.removesuffix(".weight").rpartition(".")[2]
    parent = name.removesuffix(f"{projection}.weight")
    group = next((each for each in _FUSED if projection in each and parent != name), ())
    return [each for each in (f"{parent}{member}.weight" for member in group) if each in names] or [name]


def share_global_scale(weights: Mapping[str, QArray]) -> dict[str, QArray]:
    """The same values under one global scale. Raises unless the block scales can take up the difference exactly."""
    factors = {
        name: np.float32(1 if q.global_scale is None else np.asarray(q.global_scale)) for name, q in weights.items()
    }
    if len(set(factors.values())) < 2:
        return dict(weights)
    for shared in sorted(set(factors.values()), reverse=True):
        exact = {name: np.asarray(q.scales).astype(np.float64) * factors[name] / shared for name, q in weights.items()}
        scales = {name: exact[name].astype(q.scales.dtype) for name, q in weights.items()}
        if all(np.array_equal(scales[name].astype(F32), exact[name]) for name in weights):
            return {
                name: dataclasses.replace(q, scales=jnp.asarray(scales[name]), global_scale=jnp.asarray(shared))
                for name, q in weights.items()
            }
    raise ValueError(
        f"{', '.join(weights)} have different global scales, but engines fuse them and keep only one; "
        "quantize them with jaxq.quantize_weights, or with the same scale="
    )
