"""A JAX function of a flat list of arrays, with a name by which torch's graphs can refer to it."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Aval = jax.ShapeDtypeStruct

_VJP = " vjp "
_by_name: weakref.WeakValueDictionary[str, "Program"] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """One function, with its arguments other than tensors fixed.

    Attributes:
        name: Programs of one name compute the same, in any process, since torch caches compiled graphs on disk.
        function: From arrays to a pytree of arrays.
        has_rows: For each input, whether rows of zeros may be added to it: see `buckets`.
        outputs_have_rows: The same for each output. None says that their shapes tell.
        structures: That of the result, by its number of leaves, as far as it has been traced.
        pull_backs: The programs derived from this one, which live as long as it does.
    """

    name: str
    function: Callable[..., Any]
    has_rows: tuple[bool, ...] = ()
    outputs_have_rows: tuple[bool, ...] | None = None
    structures: dict[int, Any] = dataclasses.field(default_factory=dict)
    pull_backs: dict[str, "Program"] = dataclasses.field(default_factory=dict)

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        try:
            leaves, structure = jax.tree.flatten(self.function(*arrays))
        except (TypeError, ValueError) as error:
            raise RuntimeError(str(error)) from error
        self.structures[len(leaves)] = structure
        return leaves

    def __str__(self) -> str:
        return self.name.partition("#")[0]

    def pull_back(self, wanted: str) -> "Program":
        """From the inputs and the outputs' cotangents to the gradients of those inputs for which `wanted` has a 1."""

        def gradients(*arrays: jax.Array) -> list[jax.Array]:
            inputs, cotangents = arrays[: len(wanted)], arrays[len(wanted) :]

            def differentiable_part(chosen: dict[int, jax.Array]) -> list[jax.Array]:
                outputs = self(*(chosen.get(index, each) for index, each in enumerate(inputs)))
                return [each for each in outputs if jnp.issubdtype(each.dtype, jnp.inexact)]

            _, pull = jax.vjp(
                differentiable_part, {index: inputs[index] for index, flag in enumerate(wanted) if flag == "1"}
            )
            # For complex numbers, torch's gradients are the conjugates of JAX's.
            return [each.conj() for each in pull([each.conj() for each in cotangents])[0].values()]

        if wanted not in self.pull_backs:
            # An op with rows has one differentiable output, which has them too.
            has_rows = (*self.has_rows, True) if any(self.has_rows) and _VJP not in self.name else ()
            outputs_have_rows = tuple(each for each, flag in zip(has_rows, wanted, strict=False) if flag == "1")
            self.pull_backs[wanted] = Program(f"{self.name}{_VJP}{wanted}", gradients, has_rows, outputs_have_rows)
        return self.pull_backs[wanted]


def register(program: Program) -> Program:
    """Lets `named` find a program for as long as anything else holds it."""
    return _by_name.setdefault(program.name, program)


def named(name: str) -> Program:
    root, *derivatives = name.split(_VJP)
    if root not in _by_name:
        raise RuntimeError(
            f"this process has no program {root!r}; a graph that holds jaxq's ops must be traced where it runs"
        )
    program = _by_name[root]
    for wanted in derivatives:
        program = program.pull_back(wanted)
    return program


@contextlib.contextmanager
def tracing_for(device: jax.Device, inputs: Sequence[Aval]) -> Iterator[None]:
    """JAX's settings for a call. 64-bit types are on if an input has one, so that nothing is narrowed."""
    is_wide = any(each.dtype.name in ("int64", "uint64", "float64", "complex128") for each in inputs)
    with jax.default_device(device), jax.enable_x64(is_wide or jax.enable_x64.value):
        yield
