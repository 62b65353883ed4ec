"""The primitive through which every kernel is called, so that it composes with the rest of JAX.

A bare `pallas_call` fails `shard_map`'s checks, must know its platform while tracing, may outgrow its
offsets under `vmap`, and warns of Pallas Triton's deprecation from inside the caller's `jit`.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence, Set

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Effect, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

from jaxq.formats.typing import AnyArray, PyTree
from jaxq.runtime import cards, private_jax

OFFSET_LIMIT = 2**31  # Pallas Triton's offsets wrap here.

Flat = Callable[..., list[jax.Array]]

_kernel_p = Primitive("jaxq_kernel")
_kernel_p.multiple_results = True


def call_kernel(
    kernel: Callable[..., PyTree], on_cpu: Callable[..., PyTree], partitioned: Callable[..., PyTree], *args: PyTree
) -> PyTree:
    """`kernel(*args)`, unless the program turns out to be for a CPU, or for XLA to partition. Use it under `jit`."""
    leaves, structure = jax.tree.flatten(args)
    output_structures = []

    @functools.cache  # One function is traced once.
    def flattened(function: Callable[..., PyTree]) -> Flat:
        def call(*leaves: jax.Array) -> list[jax.Array]:
            outputs, output_structure = jax.tree.flatten(function(*jax.tree.unflatten(structure, leaves)))
            output_structures.append(output_structure)
            return outputs

        return call

    outputs = _kernel_p.bind(
        *leaves, kernel=flattened(kernel), on_cpu=flattened(on_cpu), partitioned=flattened(partitioned)
    )
    if varying := frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in leaves)):
        outputs = lax.pcast(outputs, tuple(varying), to="varying")
    return jax.tree.unflatten(output_structures[0], outputs)


def _plain(avals: Sequence[AnyArray]) -> list[jax.core.ShapedArray]:
    """Without their `shard_map` axes, which mean nothing inside a kernel."""
    return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]


def _trace(kernel: Flat, avals: Sequence[AnyArray]) -> ClosedJaxpr:
    """JAX keeps the result, so lowering does not trace again."""
    with private_jax.unchecked_varying_axes():
        return jax.make_jaxpr(kernel)(*_plain(avals))


@_kernel_p.def_effectful_abstract_eval
def _abstract_eval(
    *avals: jax.core.ShapedArray, kernel: Flat, **_others: Flat
) -> tuple[list[jax.core.ShapedArray], Set[Effect]]:
    traced = _trace(kernel, avals)
    results = _plain(traced.out_avals)
    if mesh := next((aval.sharding.mesh for aval in avals if aval.sharding.mesh.are_all_axes_auto), None):
        # Only types tell the next op that it is on Auto axes.
        results = [each.update(sharding=each.sharding.update(mesh=mesh)) for each in results]
    return results, traced.effects


def _lowering(parameter: str) -> Callable[..., PyTree]:
    def lower(context: mlir.LoweringRuleContext, *operands: PyTree, **functions: Flat) -> PyTree:
        with private_jax.unchecked_varying_axes(), cards.known_to_pallas(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)
            plain = context.replace(avals_in=_plain(context.avals_in))
            function = functions["partitioned" if private_jax.is_partitioned(context) else parameter]
            results = mlir.lower_fun(jaxpr_as_fun(_trace(function, plain.avals_in)))(plain, *operands)
        if plain.tokens_out is not None:
            context.set_tokens_out(plain.tokens_out)
        return results

    return lower


def _batch(
    _axis: object, args: Sequence[jax.Array], axes: Sequence[int | None], **functions: Flat
) -> tuple[Sequence[jax.Array], Sequence[int | None]]:
    mapped = {index: jax.numpy.moveaxis(args[index], axis, 0) for index, axis in enumerate(axes) if axis is not None}
    if not mapped:
        outputs = _kernel_p.bind(*args, **functions)
        return outputs, [None] * len(outputs)

    def call_one(slices: dict[int, jax.Array]) -> list[jax.Array]:
        return _kernel_p.bind(*(slices.get(index, arg) for index, arg in enumerate(args)), **functions)

    size = len(next(iter(mapped.values())))
    one = _trace(
        functions["kernel"],
        [jax.ShapeDtypeStruct(mapped[i].shape[1:], a.dtype) if i in mapped else a for i, a in enumerate(args)],
    )
    most_elements = size * max(math.prod(aval.shape) for aval in (*one.in_avals, *one.out_avals))
    if one.effects or not 0 < most_elements <= OFFSET_LIMIT:  # Mosaic's interpreter has effects, which vmap refuses.
        outputs = lax.map(call_one, mapped)
    else:
        outputs = _kernel_p.bind(
            *args, **{name: jax.vmap(function, tuple(axes)) for name, function in functions.items()}
        )
    return outputs, [0] * len(outputs)


mlir.register_lowering(_kernel_p, _lowering("kernel"))
mlir.register_lowering(_kernel_p, _lowering("on_cpu"), platform="cpu")
batching.fancy_primitive_batchers[_kernel_p] = _batch
