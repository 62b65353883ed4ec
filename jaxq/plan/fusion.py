"""Projections that engines fuse into one product. They keep one NVFP4 global scale for it, so weights share one."""

from collections.abc import Container, Iterable

import numpy as np

from jaxq.formats.dtypes import E4M3, largest
from jaxq.formats.format import Format, get_format
from jaxq.plan.architectures import FUSED


def fused_with(name: str, names: Container[str]) -> list[str]:
    """Finds the weights that serving engines fuse with this one into a single product, such as q, k and v.

    Args:
        name: A tensor's name, `<module>.weight`.
        names: The names of the model's tensors.

    Returns:
        Those of `names` that are in its group, or else `[name]`.

    Example:
        ```python
        names = ["mlp.gate_proj.weight", "mlp.up_proj.weight", "mlp.down_proj.weight"]
        assert jaxq.plan.fused_with("mlp.up_proj.weight", names) == names[:2]
        ```
    """
    projection = name.removesuffix(".weight").rpartition(".")[2]
    parent = name.removesuffix(f"{projection}.weight")
    group = next((each for each in FUSED if projection in each and parent != name), ())
    return [each for each in (f"{parent}{member}.weight" for member in group) if each in names] or [name]


def shared_global_scale(amaxes: Iterable[float], format: str | Format) -> float | None:
    """Computes one NVFP4 global scale for weights that are fused, since engines keep only one for them.

    Args:
        amaxes: The largest magnitude of each weight.
        format: A two-level format, or its name.

    Returns:
        The `scale` to give `quantize` for each of them, or None if it would be zero or not finite.

    Example:
        ```python
        gate, up = jnp.ones((16, 32)), jnp.full((16, 32), 3.0)
        scale = jaxq.plan.shared_global_scale([float(jaxq.amax(w)) for w in (gate, up)], "nvfp4")
        gate, up = (jaxq.quantize(w, "nvfp4", scale=scale) for w in (gate, up))
        ```
    """
    scale = np.float32(max(amaxes)) / np.float32(get_format(format).codes.largest * largest(E4M3))
    return float(scale) if 0 < scale < np.inf else None
