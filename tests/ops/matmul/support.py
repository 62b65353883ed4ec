"""Operands and bounds that the products' tests share."""

import jax
import numpy as np

import jaxq
from tests.oracle import F32
from tests.support import normal


def tolerance(backend, fast_accum=False):
    on_fp8_cores = backend == "mosaic" and jax.default_backend() == "gpu"
    return (1e-2 if fast_accum else 1e-3) if on_fp8_cores else 1e-5


def operands(m, n, k, x_format="fp8", w_format="fp8"):
    """Rows of unlike magnitudes, so that a misplaced scale shows."""
    x, w = (
        normal((rows, k), F32, seed) * np.linspace(0.5, 2, rows, dtype=F32)[:, None] for seed, rows in enumerate((m, n))
    )
    return jaxq.quantize(x, x_format, backend="xla"), jaxq.quantize(w, w_format, backend="xla")


def uneven_weight(n, k, name):
    """Magnitudes change along both axes, and are far outside f16's range."""
    steps = np.add.outer(np.arange(n) // 32 % 3, np.arange(k) // 16 % 7 + np.arange(k) // 128 % 2)
    values = normal((n, k), F32, seed=1) * np.exp2(steps - 60.0).astype(F32) * np.linspace(1, 2, n, dtype=F32)[:, None]
    return jaxq.quantize(values, name, backend="xla")
