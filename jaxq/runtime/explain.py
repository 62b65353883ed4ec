"""`explain`."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxq.formats.typing import PyTree
from jaxq.runtime.device import home_of
from jaxq.runtime.dispatch import Choice, listener


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What `autocast` does with a weight: its format, or None and why it stays wide."""

    name: str
    format: str | None
    reason: str | None


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found out. Print it for a report.

    Attributes:
        choices: Each distinct choice of a back end, in the order of the calls. One has the `op`, its `backend`, the
            `device`, whether the kernel is `interpreted`, and in `passed_over` why each faster one was not taken.
        weights: For a function from `autocast`, each weight's `name` and `format`, and the `reason` why it stays wide
            or is decoded.
    """

    choices: tuple[Choice, ...]
    weights: tuple[Outcome, ...] = ()

    def __repr__(self) -> str:
        lines = [
            f"{repr(each.name)[1:-1]}: {', '.join(filter(None, (each.format or 'wide', each.reason)))}"
            for each in self.weights
        ]
        for choice in self.choices:
            lines.append(
                f"{choice.op}: {choice.backend} on {choice.device}{', interpreted' if choice.interpreted else ''}"
            )
            if choice.backend == "scaled_dot":
                lines.append("  its authors have never run this path on a GPU; `jaxq check` tests it on yours")
            lines += [f"  {backend} {reason}" for backend, reason in choice.passed_over.items()]
        return "\n".join(lines) or "no jaxq op is called"


def explain(fn: Callable[..., object], *args: PyTree, **kwargs: PyTree) -> Explanation:
    """Tells which back end each jaxq op in a function would run on, and why not on a faster one.

    The function is only traced, so nothing is computed or compiled.

    Args:
        fn: Any function that `jax.jit` could trace.
        *args: Its arguments. Arrays may be `jax.ShapeDtypeStruct`s. Others, such as a format's name, reach it as they
            are.
        **kwargs: Its keyword arguments, likewise.

    Example:
        ```python
        x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
        print(jaxq.explain(jaxq.quantize, x, "mxfp8"))
        ```
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = {
        index: leaf
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    }

    def call(traced: dict[int, jax.Array]) -> None:
        args, kwargs = jax.tree.unflatten(structure, [traced.get(index, leaf) for index, leaf in enumerate(leaves)])
        fn(*args, **kwargs)

    events: list[Choice | Outcome] = []

    def record(event: Choice | Outcome) -> None:
        if event not in events:
            events.append(event)

    with listener(record), jax.default_device(home_of(arrays)):
        jax.eval_shape(call, arrays)
    choices = tuple(each for each in events if isinstance(each, Choice))
    return Explanation(choices, tuple(each for each in events if isinstance(each, Outcome)))
