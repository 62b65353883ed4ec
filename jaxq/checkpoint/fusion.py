"""Engines keep a single NVFP4 global scale for the projections that they fuse, so files must too."""

import dataclasses
import warnings
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from jaxq.formats.dtypes import F32
from jaxq.formats.qarray import QArray

# With others, a warning will do: files have been written in which those differ.
_REFUSED = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "w1", "w3", "q_a_proj", "kv_a_proj_with_mqa")


def share_global_scale(weights: Mapping[str, QArray], *, is_trained: bool) -> dict[str, QArray]:
    """The same values under one global scale, if the block scales can take up the difference exactly."""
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
    if is_trained or next(iter(weights)).split(".")[-2] not in _REFUSED:
        warnings.warn(
            "some NVFP4 projections that engines fuse have different global scales; jaxq reads them right, "
            "but vLLM and SGLang keep only one",
            stacklevel=1,  # So that it is said once.
        )
        return dict(weights)
    raise ValueError(
        f"{', '.join(weights)} have different global scales, but engines fuse them and keep only one; "
        "quantize them with jaxq.quantize_weights, or with the same scale="
    )
