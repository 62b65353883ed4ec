"""The 16 values that best code one coordinate of a random unit vector."""

import dataclasses
import functools
import numbers

import numpy as np

from jaxq.formats.dtypes import F32

_HALF = 8
_CONVERGED = 1e-13
_TAIL = 10  # Standard deviations, beyond which float64 sees no mass.


@dataclasses.dataclass(frozen=True, eq=False)
class Codebook:
    """The 16 values that the 4-bit codes of a `RotatedArray` stand for. `lloyd_max` makes one.

    A code decodes to `levels[code] * step`, so that the int8 tensor cores can multiply it.

    Attributes:
        centroids: f32 `[16]`, ascending: the values with the least squared error, as Lloyd and Max defined them.
        bounds: f32 `[15]`, midway between the centroids, as `rmsquant` takes them.
        levels: int8 `[16]`, the centroids as whole numbers of steps.
        step: The size of a step, chosen to fit the centroids best.
    """

    centroids: np.ndarray
    bounds: np.ndarray
    levels: np.ndarray
    step: np.float32


def lloyd_max(width: int) -> Codebook:
    """Computes the codebook for rotated rows of a given width.

    It has the 16 values that best code one coordinate of a random unit vector. Stored codes depend on it, so it is the
    same in every release.

    Args:
        width: The length of a row, 2 or more.

    Returns:
        A `Codebook` of read-only NumPy arrays.

    Example:
        ```python
        bounds = jaxq.lloyd_max(128).bounds  # [15]
        ```
    """
    if not isinstance(width, numbers.Integral) or width < 2:
        raise ValueError(f"width is {width!r}, but must be an integer, 2 or more")
    return _codebook(int(width))


@functools.cache
def _codebook(width: int) -> Codebook:
    positive = _positive_centroids(width)
    exact = np.concatenate([-positive[::-1], positive])
    centroids, bounds = exact.astype(F32), ((exact[:-1] + exact[1:]) / 2).astype(F32)
    steps = np.linspace(0.5, 2, 3001)[:, None] * float(centroids[-1]) / 127
    levels = np.clip(np.rint(centroids / steps), -127, 127)
    best = np.argmin(np.square(levels * steps - centroids).sum(1))
    arrays = centroids, bounds, levels[best].astype(np.int8)
    for array in arrays:
        array.setflags(write=False)  # Every caller shares them.
    return Codebook(*arrays, np.float32(steps[best, 0]))


def _positive_centroids(width: int) -> np.ndarray:
    """The coordinate is sin(angle), and the angle's density is cos(angle)**(width - 2), which quadrature suits."""
    nodes, weights = np.polynomial.legendre.leggauss(48)
    last = min(np.pi / 2, _TAIL / width**0.5)
    centroids = np.sin((np.arange(_HALF) + 0.5) / _HALF * min(np.pi / 2, 3 / width**0.5))
    change = np.inf
    while change > _CONVERGED:
        edges = np.concatenate([[0], np.arcsin((centroids[:-1] + centroids[1:]) / 2), [last]])[:, None]
        angles = edges[:-1] + (edges[1:] - edges[:-1]) * (nodes + 1) / 2
        mass = weights * np.exp((width / 2 - 1) * np.log1p(-(np.sin(angles) ** 2)))
        previous, centroids = centroids, (mass * np.sin(angles)).sum(1) / mass.sum(1)
        change = np.abs(centroids - previous).max()
    return centroids
