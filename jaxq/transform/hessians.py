"""Runs a function on packed weights, and sums `x.T @ x` for each of their matrices."""

import functools
import threading
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxq.formats.dtypes import F32
from jaxq.formats.typing import PyTree
from jaxq.transform import ragged
from jaxq.transform.layout import regrouped
from jaxq.transform.params import is_packed
from jaxq.transform.products import Contraction, on_packed
from jaxq.transform.tracing import Traced
from jaxq.transform.views import PackedView, View


class Hessians:
    """A `Handler`. The sums are kept on the host, since a product may lie inside any loop or branch."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, int, int], np.ndarray] = {}
        self._lock = threading.Lock()

    def of(self, name: str, member: int, width: int) -> np.ndarray:
        """Zeros if that matrix has had no whole rows of x."""
        jax.effects_barrier()
        return self._sums.pop((name, member, width), np.zeros((width, width), F32))

    def multiply(self, x: jax.Array, w: View, contraction: Contraction, dtype: np.dtype) -> jax.Array | None:
        assert isinstance(w, PackedView)
        if contraction.sizes is not None:
            jax.debug.callback(
                functools.partial(self._add, w.name), w.indices()[:, None], ragged.moments(x, contraction)
            )
            return ragged.multiply(x, w, contraction, dtype, None, None)
        rows = regrouped(x, contraction.x, [contraction.batch, contraction.rows, contraction.inputs]).astype(F32)
        sharing_rows = tuple(run for run in w.stack_runs if run not in contraction.batch)
        members = regrouped(w.indices(), w.stack_runs, [contraction.batch, sharing_rows])
        whole = jax.typeof(rows).sharding.update(spec=jax.P()) if any(jax.typeof(rows).sharding.spec) else None
        moments = jnp.matmul(rows.mT, rows, precision="highest", out_sharding=whole)
        jax.debug.callback(functools.partial(self._add, w.name), members, moments)
        return on_packed(x, w, contraction, dtype, None)

    def reached(self, w: View, what: str) -> None:
        """`autocast` will say so."""

    def _add(self, name: str, members: jax.Array, moments: jax.Array) -> None:
        with self._lock:
            for own, moment in zip(np.asarray(members).tolist(), np.asarray(moments), strict=True):
                for key in ((name, member, len(moment)) for member in own):
                    self._sums[key] = self._sums.get(key, 0) + moment


def hessians_of(fn: Callable[..., PyTree], params: PyTree, batches: Iterable[tuple[PyTree, ...]]) -> Hessians:
    """Each weight's inputs come from the others as they are packed. Arguments that are no arrays are static."""
    hessians = Hessians()

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def run(params: PyTree, arrays: list[PyTree], others: tuple[PyTree, ...], structure: PyTreeDef) -> None:
        args = structure.unflatten(other if each is None else each for each, other in zip(arrays, others, strict=True))
        traced = Traced(fn, params, *args)
        packed = {name for name, weight in traced.weights.items() if is_packed(weight)}
        traced.run(hessians, traced.weights, followed=packed)

    for batch in batches:
        leaves, structure = jax.tree.flatten(batch)
        arrays = [each if isinstance(each, jax.Array | np.ndarray) else None for each in leaves]
        run(
            params,
            arrays,
            tuple(leaf if each is None else None for leaf, each in zip(leaves, arrays, strict=True)),
            structure,
        )
    return hessians
