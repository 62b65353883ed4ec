"""Flax NNX's variables, which a function may update in place. Tracing copies them, so updates are handed back."""

from collections.abc import Callable

import jax

from jaxq.formats.typing import PyTree

Updates = dict[int, PyTree]  # New values, by a variable's place in the tree.


def with_updates(fn: Callable[[PyTree], PyTree], params: PyTree) -> tuple[PyTree, Updates]:
    before = [each.get_raw_value() for each in _variables(params)]
    result = fn(params)
    after = [each.get_raw_value() for each in _variables(params)]
    if len(after) != len(before):
        raise ValueError(
            "the function adds or removes variables of its first argument, as `sow` does; return them instead"
        )
    return result, {index: new for index, (old, new) in enumerate(zip(before, after, strict=True)) if new is not old}


def update(params: PyTree, updates: Updates) -> None:
    variables = _variables(params)
    for index, value in updates.items():
        variables[index].set_raw_value(value)


def _variables(params: PyTree) -> list[PyTree]:
    return list(filter(_is_variable, jax.tree.leaves(params, _is_variable)))


def _is_variable(node: object) -> bool:
    return hasattr(type(node), "set_raw_value")  # Flax is optional.
