"""A JAX function of a flat list of arrays, with a name by which torch's graphs can refer to it."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from itertools import compress

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxq.runtime import padding
from torch_bridge.runtime.typing import PyTree, TreeFunction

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
        row_results: How many of the result's first members then get them too. None says that their shapes tell.
        is_wide: Whether a constant asks for a 64-bit type.
        row_rank: How many axes one row of the first input has.
        mixes_rows: False if the rows that are added may hold anything, since no other row's result depends on them.
        takes_extent: Whether `function` heeds the `Extent` that it is offered, and so needs no zeros in those rows.
        leaves_unwritten: Whether outputs may end in rows that no kernel writes, which then differ from run to run.
        pull_backs: The programs derived from this one, which live as long as it does.
    """

    name: str
    function: TreeFunction
    has_rows: tuple[bool, ...] = ()
    row_results: int | None = None
    is_wide: bool = False
    row_rank: int = 1
    mixes_rows: bool = True
    takes_extent: bool = False
    leaves_unwritten: bool = False
    pull_backs: dict[str, "Program"] = dataclasses.field(default_factory=dict)

    def __call__(self, *arrays: jax.Array) -> PyTree:
        with as_runtime_errors():
            return self.function(*arrays)

    @functools.cached_property
    def within_extent(self) -> "Program":
        """The same with one more input: how many of the rows are real."""

        def function(*arrays: jax.Array) -> PyTree:
            with padding.offering(padding.Extent(arrays[-1])):
                return self.function(*arrays[:-1])

        return dataclasses.replace(self, name=f"{self.name} within extent", function=function, mixes_rows=False)

    def __str__(self) -> str:
        return self.name.partition("#")[0]

    @property
    def outlives_process(self) -> bool:
        """Whether it is one of our own. A user's function gets a new name in each process."""
        return self.name.count("#") == 1

    def outputs_have_rows(self, result: PyTreeDef) -> list[bool]:
        members = [result] if self.row_results is None else result.children()[: self.row_results]
        count = sum(each.num_leaves for each in members)
        return [index < count for index in range(result.num_leaves)]

    @contextlib.contextmanager
    def precision(self, inputs: Sequence[Aval]) -> Iterator[None]:
        """Turns 64-bit types on if an argument has one, so that nothing is narrowed."""
        with jax.enable_x64(jax.enable_x64.value or self.is_wide or any(is_wide(each.dtype) for each in inputs)):
            yield

    def pull_back(self, masks: str) -> "Program":
        """From the inputs and some cotangents to some gradients.

        `masks`, such as "101/10", marks the inputs whose gradient is wanted and the outputs whose cotangent is given.
        """
        wanted, given = ([flag == "1" for flag in mask] for mask in masks.split("/"))

        def gradients(*arrays: jax.Array) -> list[jax.Array]:
            inputs, cotangents = arrays[: len(wanted)], arrays[len(wanted) :]

            def used_outputs(chosen: dict[int, jax.Array]) -> list[jax.Array]:
                outputs = self(*(chosen.get(index, each) for index, each in enumerate(inputs)))
                return list(compress(jax.tree.leaves(outputs), given))

            # Without the others, whose derivative may be NaN even where their cotangent is zero.
            _, pull = jax.vjp(used_outputs, dict(compress(enumerate(inputs), wanted)))
            # For complex numbers, torch's gradients are the conjugates of JAX's.
            return [each.conj() for each in pull([each.conj() for each in cotangents])[0].values()]

        if masks not in self.pull_backs:
            # An op with rows has one differentiable output, which has them too.
            has_rows = (*self.has_rows, True) if any(self.has_rows) and _VJP not in self.name else ()
            name = f"{self.name}{_VJP}{masks}"
            with_rows = sum(compress(has_rows, wanted))
            sums_rows = with_rows < sum(wanted)  # As the gradient of a weight or a bias does.
            mixes_rows, takes_extent = self.mixes_rows or sums_rows, self.takes_extent and not sums_rows
            self.pull_backs[masks] = Program(
                name, gradients, has_rows, with_rows, self.is_wide, self.row_rank, mixes_rows, takes_extent
            )
        return self.pull_backs[masks]


@contextlib.contextmanager
def as_runtime_errors() -> Iterator[None]:
    """Raises jaxq's refusals as torch's ops raise theirs."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from error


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
    for masks in derivatives:
        program = program.pull_back(masks)
    return program


def is_wide(dtype: np.dtype) -> bool:
    return dtype.name in ("int64", "uint64", "float64", "complex128")
