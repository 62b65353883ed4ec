"""GPTQ (arXiv 2210.17323): each column of a weight is rounded so as to make up for the errors of those before it.

With the Hessian as (I + U) D (I + U).T, for a strictly upper U, errors E cost the sum over columns j of
D[j] * (E[:, j] + E @ U[:, j])**2. So column j is best rounded from w[:, j] + E @ U[:, j], and no inverse is needed.

Columns are taken in strips. Where a strip is a whole block, it is rounded under each candidate scale, and the
best is kept.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.calibration.grid import Grid, best
from jaxq.formats.dtypes import F32
from jaxq.formats.format import Format
from jaxq.runtime.shapes import pad_to, round_up

_WIDEST_STRIP = 32
# Added to the Hessian's diagonal, as shares of its mean and of each entry. One huge input must not damp the rest away.
_COMMON_DAMPING, _OWN_DAMPING = 1e-4, 0.1
_RIDGE = 1e-4  # Enough that rounding leaves a singular matrix of correlations positive.


def strip_width(format: Format) -> int:
    return math.gcd(format.block[1] or _WIDEST_STRIP, _WIDEST_STRIP)


def is_regular(hessian: jax.Array) -> jax.Array:
    """Whether it is positive, and its inputs vary in at least half as many directions as there are live ones."""
    sizes = jnp.diagonal(hessian)
    inverse = jnp.where(sizes > 0, lax.rsqrt(sizes), 0)
    correlations = hessian * inverse[:, None] * inverse[None, :]
    pivots = jnp.diagonal(jnp.linalg.cholesky(correlations + _RIDGE * jnp.eye(len(sizes), dtype=F32))) ** 2
    rank = jnp.sum(pivots > 10 * _RIDGE)
    return (rank > 0) & (2 * rank >= jnp.sum(sizes > 0)) & (sizes >= 0).all() & jnp.isfinite(pivots).all()


class _Factors(NamedTuple):
    """Of a Hessian whose inputs are in `order`: the largest strips first, and within each the largest inputs."""

    order: jax.Array
    feedback: jax.Array  # U.T
    weights: jax.Array  # D

    @classmethod
    def of(cls, hessian: jax.Array, width: int) -> Self:
        sizes = jnp.diagonal(hessian)
        by_strip = sizes.reshape(-1, width)
        strips = jnp.argsort(-by_strip.max(1))
        order = (strips[:, None] * width + jnp.argsort(-by_strip[strips], 1)).ravel()
        # A dead input gets no feedback, and counts in its block's scale as much as most do.
        usual = jnp.nanmedian(jnp.where(sizes > 0, sizes, jnp.nan))
        damping = jnp.where(sizes > 0, _COMMON_DAMPING * sizes.mean() + _OWN_DAMPING * sizes, usual)
        backwards = jnp.ix_(order[::-1], order[::-1])
        upper = jnp.linalg.cholesky(((hessian + jnp.diag(damping)) / usual)[backwards])[::-1, ::-1]
        pivots = jnp.diagonal(upper)
        return cls(order, jnp.triu(upper / pivots[None, :], 1).T, pivots**2)


def gptq(w: jax.Array, grid: Grid, hessian: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rounded values, and the number of each block's candidate. Only blocks of one strip may have several."""
    (n, k), width = w.shape, strip_width(grid.format)
    height, block_width = grid.format.block[0] or n, grid.format.block[1] or round_up(k, width)
    length, block_of_row = round_up(k, width), jnp.arange(n, dtype=jnp.int32) // height
    order, feedback, weights = _Factors.of(pad_to(hessian, (length, length)), width)
    columns, multipliers = pad_to(w, (n, length)).T[order], grid.multipliers.transpose(2, 0, 1)

    def round_strip(carry: tuple[jax.Array, jax.Array], first: jax.Array) -> tuple[tuple[jax.Array, jax.Array], None]:
        errors, choices = carry
        own, rows, own_weights = (lax.dynamic_slice_in_dim(each, first, width) for each in (columns, feedback, weights))
        block, within = order[first] // block_width, lax.dynamic_slice_in_dim(rows, first, width, 1)
        corrected, multiplier = own + jnp.matmul(rows, errors, precision="highest"), multipliers[block][:, block_of_row]

        def round_column(j: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            trial_errors, losses = state
            target = corrected[j][None] + jnp.tensordot(within[j], trial_errors, 1, precision="highest")
            rounded = grid.rounded(target, multiplier)
            losses += own_weights[j] * jnp.square((target - rounded) / multiplier[:1])
            return trial_errors.at[j].set(own[j][None] - rounded), losses

        start = jnp.zeros((width, *multiplier.shape), F32), jnp.zeros_like(multiplier)
        trial_errors, losses = lax.fori_loop(0, width, round_column, start)
        choice = best(jax.ops.segment_sum(losses.T, block_of_row, len(choices)).T)
        kept = jnp.take_along_axis(trial_errors, choice[block_of_row][None, None], 1)[:, 0]
        return (lax.dynamic_update_slice_in_dim(errors, kept, first, 0), choices.at[:, block].set(choice)), None

    start = jnp.zeros_like(columns), jnp.zeros(grid.candidates.shape[1:], jnp.int32)
    (errors, choices), _ = lax.scan(round_strip, start, jnp.arange(0, length, width, dtype=jnp.int32))
    return (columns - errors)[jnp.argsort(order)[:k]].T, choices
