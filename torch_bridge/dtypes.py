"""Types have the same names in both frameworks."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch


def to_jax_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype == torch.float4_e2m1fn_x2:  # Packed FP4 cannot cross DLPack.
        return jnp.dtype(jnp.uint8)
    return jnp.dtype(str(dtype).removeprefix("torch."))


def to_torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return getattr(torch, dtype.name)
