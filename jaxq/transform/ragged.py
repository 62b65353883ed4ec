"""`lax.ragged_dot`, as a grouped product."""

import warnings
from collections.abc import Set

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq import training
from jaxq.formats.dtypes import F32
from jaxq.ops.matmul.api import grouped_linear
from jaxq.plan import Plan, Step
from jaxq.runtime.dispatch import listener
from jaxq.runtime.groups import ends_of
from jaxq.training.experts.rounding import cannot_round
from jaxq.transform.layout import as_stored, regrouped
from jaxq.transform.products import Contraction
from jaxq.transform.views import PackedView, View, WideView


def contraction_of(
    x: jax.Array, w: View, sizes: jax.Array, numbers: lax.RaggedDotDimensionNumbers
) -> Contraction | None:
    """Its batch is the experts. None unless x is a matrix whose rows are ragged, and w a stack of matrices."""
    ((x_inputs, w_inputs), (batch, _)), experts = numbers.dot_dimension_numbers, numbers.rhs_group_dimensions
    is_plain = [*x_inputs] == [1] and [*numbers.lhs_ragged_dimensions] == [0] and not batch and len(experts) == 1
    if not is_plain or (x.ndim, len(w.layout.axes), sizes.ndim) != (2, 3, 1):
        return None
    dense = Contraction.of((len(sizes), *x.shape), w, (((2,), w_inputs), ((0,), experts)), is_left=False)
    runs = w.layout.axes[experts[0]]
    if runs != (w.stack_runs if isinstance(w, PackedView) else dense.batch):  # Experts must lie in their own order.
        return None
    return dense._replace(x=dense.x[len(runs) :], result=dense.result[1:], sizes=sizes)


def multiply(
    x: jax.Array,
    w: View,
    contraction: Contraction,
    dtype: np.dtype,
    recipe: training.Recipe | None,
    backend: str | None,
) -> jax.Array | None:
    """None leaves the product as it is."""
    sizes, outputs = contraction.sizes, contraction.outputs
    assert sizes is not None
    rows = regrouped(x, contraction.x, [contraction.rows, contraction.inputs])
    if isinstance(w, PackedView):
        stack = w.matrices()
        stack = stack if stack.ndim == 3 else jax.tree.map(lambda part: part[None], stack)  # A lone expert.
        y = grouped_linear(rows, stack, sizes, act_format=w.act_format, out_dtype=dtype, backend=backend)
    elif recipe is None:
        return None
    else:
        assert isinstance(w, WideView)
        wide = regrouped(w.source, as_stored(w.layout.runs), [contraction.batch, outputs, contraction.inputs])
        rows = rows if rows.dtype == dtype else rows.astype(F32)  # The result has their type, and is rounded once.
        y = training.grouped_linear(rows, wide, sizes, recipe=recipe, backend=backend).astype(dtype)
    return regrouped(y, contraction.rows + outputs, contraction.result)


def moments(x: jax.Array, contraction: Contraction) -> jax.Array:
    """`x.T @ x` of each expert's rows."""
    assert contraction.sizes is not None
    rows = regrouped(x, contraction.x, [contraction.rows, contraction.inputs]).astype(F32)
    ends, numbers = ends_of(contraction.sizes, len(rows)), jnp.arange(len(rows), dtype=jnp.int32)[:, None]

    def of_expert(bounds: tuple[jax.Array, jax.Array]) -> jax.Array:
        own = jnp.where((bounds[0] <= numbers) & (numbers < bounds[1]), rows, 0)
        return jnp.matmul(own.T, own, precision="highest")

    return lax.map(of_expert, (jnp.pad(ends[:-1], (1, 0)), ends))


def within_reach(plan: Plan, experts: Set[str], recipe: training.Recipe | None) -> Plan:
    """The experts stay wide in a recipe that they lack."""
    left = sorted(name for name in experts if plan[name].format)
    if not left or recipe is None or (objection := cannot_round(recipe)) is None:
        return plan
    if listener.value is None:
        warnings.warn(f"autocast leaves {', '.join(left)} wide, since {objection}", stacklevel=3)
    return Plan(Step(step.weight, None, objection) if name in left else step for name, step in plan.items())
