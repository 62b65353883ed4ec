"""Types have the same names in both frameworks."""

import jax.numpy as jnp
import numpy as np
import torch


def to_jax_dtype(dtype: torch.dtype) -> np.dtype:
    if dtype == torch.float4_e2m1fn_x2:  # Packed FP4 cannot cross DLPack.
        return jnp.dtype(jnp.uint8)
    return jnp.dtype(str(dtype).removeprefix("torch."))


def to_torch_dtype(dtype: np.dtype) -> torch.dtype:
    if not hasattr(torch, dtype.name):
        raise RuntimeError(
            f"torch has no type for {dtype.name}; return 4-bit codes packed in uint8, and keys as their key_data"
        )
    return getattr(torch, dtype.name)
