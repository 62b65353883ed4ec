"""`fit`, for one weight and for many."""

import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxq.calibration import gptq
from jaxq.calibration.grid import Grid
from jaxq.calibration.search import search
from jaxq.formats.format import Format, get_format
from jaxq.formats.minifloat import widen
from jaxq.formats.qarray import QArray
from jaxq.ops.quantize import quantize
from jaxq.runtime import arguments


class FallbackWarning(UserWarning):
    """Warns that GPTQ had too little data, so a weight, or some of its columns, got only the search of scales."""


def fit(
    w: ArrayLike, format: str | Format, *, hessian: ArrayLike | None = None, scale: ArrayLike | None = None
) -> QArray:
    """Quantizes a weight with less error than `quantize`. The result has the same format, and runs on the same kernels.

    Each block gets the best of several scales. With a Hessian, GPTQ also lowers the error of `x @ w.T`, at some cost to
    that of w itself. Where the Hessian is singular, or inputs are always zero, a `FallbackWarning` says so, unless the
    call is traced.

    Args:
        w: `[N, K]`. For a stack of matrices, use `jax.vmap` or `jax.lax.map`.
        format: A name or a `Format`.
        hessian: `x.T @ x`, `[K, K]`, for typical inputs x, in any scale. It should sum many more than K rows.
        scale: A fixed per-tensor scale or, for NVFP4, global scale.

    Returns:
        `[N, K]`.

    Example:
        ```python
        x = jax.random.normal(jax.random.key(0), (256, 32))
        w = jax.random.normal(jax.random.key(1), (16, 32))
        q = jaxq.calibration.fit(w, "nvfp4", hessian=x.T @ x)
        ```
    """
    q, shortfall = _checked_fit(w, format, hessian, scale)
    if shortfall:
        warnings.warn(shortfall, FallbackWarning, stacklevel=2)
    return q


class Fitting(contextlib.AbstractContextManager["Fitting"]):
    """Fits many weights inside a `with` block, and at its end warns once for each cause of a fallback.

    Example:
        ```python
        weights = {"up": jnp.ones((16, 32)), "down": jnp.ones((16, 32))}
        with jaxq.calibration.Fitting() as fitting:
            packed = {name: fitting.fit(name, w, "nvfp4") for name, w in weights.items()}
        ```
    """

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = {}

    def fit(
        self,
        name: str,
        w: ArrayLike,
        format: str | Format,
        *,
        hessian: ArrayLike | None = None,
        scale: ArrayLike | None = None,
    ) -> QArray:
        """Does what `jaxq.calibration.fit` does. `name` is what a warning calls the weight."""
        q, shortfall = _checked_fit(w, format, hessian, scale)
        if shortfall:
            self._names.setdefault(shortfall, []).append(name)
        return q

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for shortfall, (first, *others) in self._names.items() if kind is None else ():
            more = f" and {len(others)} more" if others else ""
            warnings.warn(f"{first!r}{more}: {shortfall}", FallbackWarning, stacklevel=2)


def _checked_fit(
    w: ArrayLike, format: str | Format, hessian: ArrayLike | None, scale: ArrayLike | None
) -> tuple[QArray, str | None]:
    format = get_format(format)
    w = arguments.quantizable(w, format, "w")
    if w.ndim != 2:
        raise ValueError(f"w has shape {w.shape}, but must be [N, K]; map fit over a stack")
    if hessian is not None:
        hessian = arguments.shaped("hessian", arguments.array("hessian", hessian), (w.shape[1],) * 2, "x.T @ x")
    nearest = quantize(w, format, scale=scale)
    if not w.size:
        return nearest, None
    q, used_gptq = _fit(lax.stop_gradient(w), nearest, hessian, is_scale_fixed=scale is not None and format.per_tensor)
    is_known = hessian is not None and arguments.is_visible(used_gptq)
    return q, _shortfall(w, jnp.asarray(hessian), bool(used_gptq)) if is_known else None


# XLA's autotuner is a third of its compile on a GPU, but halves the time of a large weight, so it stays on.
@functools.partial(jax.jit, static_argnames="is_scale_fixed")
def _fit(w: jax.Array, nearest: QArray, hessian: jax.Array | None, *, is_scale_fixed: bool) -> tuple[QArray, jax.Array]:
    w, grid = widen(w), Grid.around(nearest)
    grid = Grid(nearest, grid.candidates[:1]) if is_scale_fixed else grid

    def searched() -> QArray:
        return grid.only(search(w, grid)).quantized(w)

    if hessian is None:
        return searched(), jnp.bool_(False)
    moments = widen(lax.stop_gradient(hessian))

    def corrected() -> QArray:
        format = grid.format
        own = grid if gptq.strip_width(format) == format.block[1] else grid.only(search(w, grid))
        values, choices = gptq.gptq(w, own, moments)
        return own.only(choices).quantized(values)

    is_usable = gptq.is_regular(moments) & jnp.isfinite(w).all()
    return lax.cond(is_usable, corrected, searched), is_usable


def _shortfall(w: jax.Array, hessian: jax.Array, used_gptq: bool) -> str | None:
    dead = int(np.sum(np.asarray(jnp.diagonal(hessian)) == 0))
    if used_gptq:
        return "some inputs are always zero, so their columns are only searched" if dead else None
    if dead == len(hessian):
        cause = "the weight saw no input"
    elif not (jnp.isfinite(w).all() and jnp.isfinite(hessian).all()):
        cause = "the weight or its Hessian is not finite"
    else:
        cause = "the Hessian is singular, as it is for too few tokens"
    return f"{cause}, so only the scales are searched"
