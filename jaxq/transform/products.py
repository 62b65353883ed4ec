"""Any contraction of an activation with a weight, as `x @ w.T`."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.qarray import QArray
from jaxq.formats.sharding import names_of, shardings_of, spec_of
from jaxq.ops.matmul.api import batched_linear, linear
from jaxq.ops.matmul.shards import linear_on
from jaxq.runtime.dispatch import target_for
from jaxq.runtime.groups import Groups
from jaxq.runtime.shapes import as_rows
from jaxq.transform.layout import Run, Runs, as_stored, regrouped, size_of
from jaxq.transform.sharing import Casts
from jaxq.transform.views import PackedView, View, WideView

_LOWEST_TILE, _HIGHEST_TILE = 8, 256


class Contraction(NamedTuple):
    """Both operands and the result as runs. Those of `x` alone have negative strides, which only name them.

    With `sizes`, the batch is of experts, each of which takes so many of the rows. x and the result then lack it.
    """

    x: Runs
    result: tuple[Runs, ...]
    batch: Runs
    rows: Runs
    outputs: Runs
    inputs: Runs
    sizes: jax.Array | None = None

    @classmethod
    def of(cls, x_shape: tuple[int, ...], w: View, dimensions: lax.DotDimensionNumbers, is_left: bool) -> Self:
        """`is_left` says that the weight is the first operand."""
        (x_inputs, w_inputs), (x_batch, w_batch) = (pair[::-1] if is_left else pair for pair in dimensions)
        shared = dict(zip((*x_inputs, *x_batch), (*w_inputs, *w_batch), strict=True))
        rows = {axis: Run(size, -1 - axis) for axis, size in enumerate(x_shape) if axis not in shared}
        x = [w.layout.axes[shared[axis]] if axis in shared else (rows[axis],) for axis in range(len(x_shape))]
        outputs = [runs for axis, runs in enumerate(w.layout.axes) if axis not in shared.values()]
        free = [(run,) for run in rows.values()]
        return cls(
            sum(x, ()),
            (*(w.layout.axes[axis] for axis in w_batch), *(outputs + free if is_left else free + outputs)),
            as_stored(w.layout.runs_of(w_batch)),
            tuple(rows.values()),
            as_stored(sum(outputs, ())),
            as_stored(w.layout.runs_of(w_inputs)),
        )

    def of_matrices(self, multiply: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """`multiply` takes [*rows, inputs], or with a batch [*rows, batch, inputs], and gives outputs for inputs."""
        leading = [(run,) for run in self.rows] + ([self.batch] if self.batch else [])
        y = multiply(regrouped(x, self.x, [*leading, self.inputs]))
        return regrouped(y, self.rows + self.batch + self.outputs, self.result)


def in_recipe(
    x: jax.Array,
    w: WideView,
    contraction: Contraction,
    dtype: np.dtype,
    training_linear: Callable[..., jax.Array],
    casts: Casts | None = None,
) -> jax.Array:
    """The weight is rounded from its own type, and is not moved if it is stored as [out, in] or as [in, out]."""
    batch, outputs, inputs = contraction.batch, contraction.outputs, contraction.inputs
    is_transposed = bool(inputs and outputs) and inputs[0].stride > outputs[0].stride
    axes = [inputs, outputs] if is_transposed else [outputs, inputs]
    matrices = regrouped(w.source, as_stored(w.layout.runs), [batch, *axes] if batch else axes)
    multiply = functools.partial(training_linear, transposed=is_transposed)

    def product(rows: jax.Array) -> jax.Array:
        if batch:
            return jax.vmap(multiply, (-2, 0), -2)(rows, matrices)
        view = rows.dtype, rows.shape, tuple(contraction.x.index(run) for run in contraction.rows + inputs)
        return multiply(
            casts.of(x, (view, tuple(run.size for run in contraction.x)), rows) if casts else rows, matrices
        )

    # The result has the rows' type, and is to be rounded once.
    return contraction.of_matrices(product, x if x.dtype == dtype else x.astype(np.float32)).astype(dtype)


def fits(w: PackedView, contraction: Contraction) -> bool:
    """Whether the sum runs along the packed rows."""
    inputs = as_stored(run for run in w.layout.runs if w.axis_of(run) == -1)
    return contraction.inputs == inputs and set(contraction.batch) <= set(w.stack_runs)


def on_packed(x: jax.Array, w: PackedView, contraction: Contraction, dtype: np.dtype, backend: str | None) -> jax.Array:
    single = functools.partial(linear, act_format=w.act_format, out_dtype=dtype, backend=backend)
    if spread := tuple(run for run in w.stack_runs if run not in contraction.batch):  # Each matrix takes all of x.
        x = jnp.broadcast_to(x, (size_of(spread), *x.shape))
        outputs = tuple(run for run in contraction.outputs if run not in spread)
        contraction = contraction._replace(x=spread + contraction.x, batch=w.stack_runs, outputs=outputs)

    def multiply(x: jax.Array) -> jax.Array:
        if w.member is not None and not w.stack_runs and not w.act_format and x.size and not _is_split(x):
            return _on_member(x, w.source, w.member, dtype, backend)
        q = _gathered_for(x, len(contraction.rows), w.matrices())
        if not w.stack_runs:
            return single(x, q[0] if q.ndim == 3 else q)
        if w.act_format:
            return jax.vmap(single, (-2, 0), -2)(x, q.per_member())
        return jnp.asarray(batched_linear(x, q, out_dtype=dtype, backend=backend))

    return contraction.of_matrices(multiply, x)


def _on_member(x: jax.Array, stack: QArray, member: jax.Array, dtype: np.dtype, backend: str | None) -> jax.Array:
    """As a grouped product in which one expert has every row, so that the kernel reads the stack where it is."""
    rows = as_rows(x)
    height = min(max(_LOWEST_TILE, 1 << (len(rows) - 1).bit_length()), _HIGHEST_TILE)
    tops = np.arange(0, len(rows), height, dtype=np.int32)
    tiles = jnp.stack([jnp.full(tops.shape, member), tops, np.minimum(tops + height, len(rows))])
    groups = Groups(tiles, jnp.full(1, len(tops), np.int32), height)
    y = linear_on(target_for("linear", backend, x, stack), None, dtype, False, rows, stack, None, None, groups)
    return y.reshape(*x.shape[:-1], y.shape[-1])


def _gathered_for(x: jax.Array, rank: int, q: QArray) -> QArray:
    """Over the Explicit axes that split x's rows too, as `dot_general` would do. The codes travel, not the values."""
    of_rows, sharding = set(sum(names_of(jax.typeof(x).sharding.spec, rank)[:rank], ())), jax.typeof(q.codes).sharding
    names = names_of(sharding.spec, q.ndim)
    kept = [() if of_rows & set(each) else each for each in names]
    return q if kept == names else jax.reshard(q, shardings_of(q, sharding.update(spec=spec_of(kept))))


def _is_split(x: jax.Array) -> bool:
    """A grouped product's rows cannot be, and over Auto axes no type tells."""
    sharding = jax.typeof(x).sharding
    return any(sharding.spec[:-1]) or bool(sharding.mesh.auto_axes)
