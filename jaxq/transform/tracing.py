"""Calls a function with views in place of some of its parameters."""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from jaxq.formats.typing import PyTree
from jaxq.transform.interpreter import Handler, Interpreter
from jaxq.transform.params import is_packed, is_weight, named_leaves, view_of, with_leaves


class Traced:
    """`fn(params, *args)`, traced once with wide weights. The other arguments may be anything."""

    def __init__(self, fn: Callable[..., PyTree], params: PyTree, *args: PyTree) -> None:
        args = tuple(map(_without_numpy, args))
        self.leaves = dict(named_leaves(params))
        self.weights = {name: leaf for name, leaf in self.leaves.items() if is_weight(leaf)}

        def flat(*wide: jax.Array) -> list[jax.Array]:
            traced = with_leaves(params, dict(zip(self.weights, wide, strict=True)))
            results, self._structure = jax.tree.flatten(fn(traced, *args))
            self._results = [_TRACED if isinstance(each, jax.Array) else each for each in results]
            return [each for each in results if isinstance(each, jax.Array)]

        self._jaxpr = jax.make_jaxpr(flat)(*map(_as_wide, self.weights.values()))

    def run(self, handler: Handler, weights: Mapping[str, PyTree], *, followed: set[str]) -> PyTree:
        """The products of those that are `followed` go to the handler."""
        interpreter = Interpreter(handler)
        args = [view_of(name, weights[name]) if name in followed else weights[name] for name in self.weights]
        arrays = iter(interpreter.arrays(interpreter.run(self._jaxpr, args), "the function's result"))
        results = [next(arrays) if each is _TRACED else each for each in self._results]
        return jax.tree.unflatten(self._structure, results)


_TRACED = object()


def _without_numpy(argument: PyTree) -> PyTree:
    """As under `jit`, since a traced index cannot select from a NumPy array. Other arguments stay the same objects."""

    def is_numpy(leaf: object) -> bool:
        return isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"

    if not any(map(is_numpy, jax.tree.leaves(argument))):
        return argument
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if is_numpy(leaf) else leaf, argument)


def _as_wide(weight: PyTree) -> jax.Array | np.ndarray | jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda packed: view_of("a weight", packed).values(), weight) if is_packed(weight) else weight
