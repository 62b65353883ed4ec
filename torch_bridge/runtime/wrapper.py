"""Makes torch functions of JAX functions."""

import dataclasses
import functools
import hashlib
import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TypeGuard

import jax
import numpy as np
import torch
from jax.tree_util import PyTreeDef
from torch import Tensor

import jaxq
from torch_bridge.runtime import library, templates
from torch_bridge.runtime.dtypes import to_jax_dtype
from torch_bridge.runtime.program import Program, is_wide, register
from torch_bridge.runtime.qtensor import QTensor, as_qarray, as_qtensor
from torch_bridge.runtime.typing import PyTree, TreeFunction

_PROGRAMS_PER_FUNCTION = 256
_FLOATS = float, complex, np.inexact


def wrap(fn: TreeFunction) -> TreeFunction:
    """Makes a torch function of a JAX function, with gradients from `jax.vjp`.

    Args:
        fn: A pure function of pytrees of arrays, as for `jax.jit`. A `QTensor` reaches it as a `QArray`, and a
            `torch.dtype` as JAX's.

    Returns:
        The same function of pytrees of tensors. Leaves other than tensors are static: they must be hashable, and each
        new value compiles anew, as does each new shape.

    Example:
        ```python
        gelu = torch_bridge.wrap(jax.nn.gelu)
        gelu(torch.randn(8, requires_grad=True)).sum().backward()
        ```
    """
    name = getattr(fn, "__name__", "function")
    wrapped = _as_torch_function(Definition(f"{name}#{uuid.uuid4().hex}", fn))
    wrapped.__name__, wrapped.__doc__ = name, fn.__doc__
    return wrapped


def define_op(name: str, fn: TreeFunction, **options: PyTree) -> TreeFunction:
    """`wrap` for our own ops, whose names hold from one process to the next. The options are `Definition`'s."""
    return _as_torch_function(Definition(name, fn, **options))


@dataclasses.dataclass(frozen=True)
class Definition:
    """A wrapped function.

    Attributes:
        name: Unique.
        fn: The JAX function.
        differentiable: False detaches the results.
        row_arguments: How many positional arguments have the rows that `buckets` may pad.
        row_results: As for `Program`.
        row_rank: As for `Program`.
        flattens_rows: Whether `fn` takes all leading axes as one, even for a format whose blocks span rows.
        by_row: Whether a row's result depends on no other row, unless a format takes one scale from them all.
        takes_extent: As for `Program`.
        leaves_unwritten: As for `Program`.
    """

    name: str
    fn: TreeFunction
    differentiable: bool = True
    row_arguments: int = 0
    row_results: int | None = None
    row_rank: int = 1
    flattens_rows: bool = False
    by_row: bool = False
    takes_extent: bool = False
    leaves_unwritten: bool = False

    def specialize(self, structure: PyTreeDef, *leaves: Hashable) -> Program:
        """The program for `(args, kwargs)`, flattened, with the class `Tensor` in each tensor's place."""

        def function(*arrays: jax.Array) -> PyTree:
            remaining = iter(arrays)
            filled = [
                next(remaining) if leaf is Tensor else to_jax_dtype(leaf) if isinstance(leaf, torch.dtype) else leaf
                for leaf in leaves
            ]
            args, kwargs = _convert(jax.tree.unflatten(structure, filled), QTensor, as_qarray)
            return _convert(self.fn(*args, **kwargs), jaxq.QArray, as_qtensor)

        args, _ = jax.tree.unflatten(structure, leaves)
        formats = [jaxq.get_format(leaf) for leaf in leaves if _is_format(leaf)]
        # Blocks that span rows would be cut differently once rows are flattened.
        can_pad = self.flattens_rows or all(each.block[0] in (1, None) for each in formats)
        mixes_rows = not self.by_row or any(each.has_outer_scale for each in formats)
        padded = _count_tensors(args[: self.row_arguments]) if can_pad else 0
        has_rows = tuple(index < padded for index in range(_count_tensors(leaves)))
        wide = any(isinstance(leaf, torch.dtype) and is_wide(to_jax_dtype(leaf)) for leaf in leaves)
        # A user's constants may differ and yet print alike.
        text = uuid.uuid4().hex if "#" in self.name else f"{structure} {leaves}"
        name = f"{self.name}#{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        traits = self.row_results, wide, self.row_rank, mixes_rows, self.takes_extent, self.leaves_unwritten
        return register(Program(name, function, has_rows, *traits))


Specializer = Callable[[PyTreeDef, Sequence[Hashable]], Program]
_specializers: weakref.WeakValueDictionary[str, Specializer] = weakref.WeakValueDictionary()


def _remembering(definition: Definition) -> Specializer:
    @functools.lru_cache(_PROGRAMS_PER_FUNCTION, typed=True)
    def remembered(_spellings: tuple[str, ...], structure: PyTreeDef, *leaves: Hashable) -> Program:
        return definition.specialize(structure, *leaves)

    # -0.0 equals 0.0, and yet gives other results.
    return lambda structure, leaves: remembered(
        tuple([repr(leaf) for leaf in leaves if isinstance(leaf, _FLOATS)]), structure, *leaves
    )


def _as_torch_function(definition: Definition) -> TreeFunction:
    name, differentiable = definition.name, definition.differentiable
    specialize = _specializers[name] = _remembering(definition)

    def eager(args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
        leaves, structure = jax.tree_util.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        try:
            program = specialize(structure, [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        except TypeError as error:
            raise RuntimeError(
                f"{name.partition('#')[0]} takes tensors and hashable constants ({error}); convert it to a tensor"
            ) from error
        structure, outputs = library.apply(program, tensors, differentiable)
        result = jax.tree_util.tree_unflatten(structure, outputs)
        if differentiable and len(outputs) > 1 and any(t.requires_grad for t in outputs):
            return _convert(result, QTensor, QTensor.detach)
        return result

    outside_the_graph = torch.compiler.disable(eager, reason=templates.LIMITS)

    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if not torch.compiler.is_dynamo_compiling():
            return eager(args, kwargs)
        # TorchDynamo cannot trace JAX's pytrees.
        tensors: list[Tensor] = []
        if (arguments := templates.hollow((args, kwargs), tensors)) is not None:
            program = _program_for(name, arguments)
            outputs = library.call(tensors if differentiable else [t.detach() for t in tensors], program)
            if (result := _result_template(program)) is not None:
                return templates.fill(result, outputs)
        return outside_the_graph(args, kwargs)

    return wrapped


@torch.compiler.assume_constant_result
def _program_for(name: str, template: templates.Template) -> str:
    leaves, structure = jax.tree.flatten(templates.fill(template, None))
    return _specializers[name](structure, leaves).name


@torch.compiler.assume_constant_result
def _result_template(program: str) -> templates.Template | None:
    structure = library.traced_structure(program)
    return templates.hollow(jax.tree.unflatten(structure, [Tensor] * structure.num_leaves), [])


def _convert(tree: PyTree, kind: type, convert: Callable[[PyTree], PyTree]) -> PyTree:
    return jax.tree.map(
        lambda node: convert(node) if isinstance(node, kind) else node,
        tree,
        is_leaf=lambda node: isinstance(node, kind),
    )


def _count_tensors(tree: PyTree) -> int:
    return sum(leaf is Tensor for leaf in jax.tree.leaves(tree))


def _is_format(leaf: PyTree) -> TypeGuard[str | jaxq.Format]:
    return isinstance(leaf, jaxq.Format) or (isinstance(leaf, str) and leaf in jaxq.format_names())
