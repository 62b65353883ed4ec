"""Runs a jaxpr in which some values are `View`s, and hands their products to a `Handler`."""

import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxq.formats.dtypes import WIDE_DTYPES
from jaxq.formats.typing import PyTree
from jaxq.runtime.gradients import straight_through
from jaxq.transform import moves, ragged
from jaxq.transform.layout import size_of
from jaxq.transform.moves import Value
from jaxq.transform.products import Contraction, fits
from jaxq.transform.views import PackedView, ShardMapOperand, View

Values = Sequence[Value]

_PACKAGE = pathlib.Path(__file__).parents[1]


class Handler(Protocol):
    def multiply(self, x: jax.Array, w: View, contraction: Contraction, dtype: np.dtype) -> jax.Array | None:
        """None leaves the product as it is."""

    def reached(self, w: View, what: str) -> None:
        """Is told that the weight's values are needed."""


class Interpreter:
    """Each method that is named for a primitive gives its results, or None to have it run as it is."""

    def __init__(self, handler: Handler) -> None:
        self._handler, self._products = handler, 0
        self._rules: dict[str, Callable[[JaxprEqn, Values], Values | None]] = {
            "dot_general": self._dot_general,
            "ragged_dot_general": self._ragged_dot_general,
            "jit": self._jit,
            "closed_call": lambda eqn, args: self.run(eqn.params["call_jaxpr"], args),
            "remat2": self._remat,
            "scan": self._scan,
            "while": self._while,
            "cond": self._cond,
            "custom_jvp_call": self._custom_derivative,
            "custom_vjp_call": self._custom_derivative,
            "shard_map": self._shard_map,
        }

    def run(self, program: Jaxpr | ClosedJaxpr, args: Values) -> list[Value]:
        jaxpr = cast(Jaxpr, getattr(program, "jaxpr", program))  # They are one class from jax 0.11.
        known: dict[Var, Value] = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
        known |= zip(jaxpr.invars, args, strict=True)
        last_reads = {each: eqn for eqn in jaxpr.eqns for each in eqn.invars if isinstance(each, Var)}

        def read(atoms: Sequence[Var | Literal]) -> list[Value]:
            return [each.val if isinstance(each, Literal) else known[each] for each in atoms]

        for eqn in jaxpr.eqns:
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
                known |= zip(eqn.outvars, self._apply(eqn, read(eqn.invars)), strict=True)
            for each in eqn.invars:  # Outside jit, they hold memory.
                if isinstance(each, Var) and last_reads[each] is eqn and each not in jaxpr.outvars:
                    known.pop(each, None)
        return read(jaxpr.outvars)

    def arrays(self, values: Values, what: str) -> list[jax.Array]:
        for each in values:
            if isinstance(each, View):
                self._handler.reached(each, what)
        return [each.values() if isinstance(each, View) else each for each in values]

    def _apply(self, eqn: JaxprEqn, args: Values) -> Values:
        what = eqn.primitive.name
        if any(isinstance(each, View) for each in args):
            if _is_ours(eqn):
                what = "one of jaxq's own ops"
            elif (results := self._rules.get(what, moves.follow)(eqn, args)) is not None:
                return results
        return moves.bind(eqn, self.arrays(args, what))

    def _dot_general(self, eqn: JaxprEqn, args: Values) -> Values | None:
        is_left = isinstance(args[0], View)
        w, x = args if is_left else args[::-1]
        if isinstance(x, View):
            return moves.bind(eqn, self.arrays(args, "a product of two weights"))
        assert isinstance(w, View)
        contraction = Contraction.of(np.shape(x), w, eqn.params["dimension_numbers"], is_left)
        return self._product(eqn, args, x, w, contraction)

    def _ragged_dot_general(self, eqn: JaxprEqn, args: Values) -> Values | None:
        x, w, sizes = args
        if isinstance(x, View) or not isinstance(w, View) or isinstance(sizes, View):
            return None
        contraction = ragged.contraction_of(x, w, sizes, eqn.params["ragged_dot_dimension_numbers"])
        if contraction is None or eqn.params["group_offset"] is not None:
            return moves.bind(eqn, self.arrays(args, "a ragged product that is not of rows by whole experts"))
        return self._product(eqn, args, x, w, contraction)

    def _product(self, eqn: JaxprEqn, args: Values, x: jax.Array, w: View, contraction: Contraction) -> Values:
        result = moves.type_of(eqn.outvars[0])
        if min(map(size_of, (contraction.inputs, contraction.outputs))) == 1:
            return moves.bind(eqn, self.arrays(args, "a product that takes it as a vector"))
        if x.dtype not in WIDE_DTYPES or result.dtype not in WIDE_DTYPES:
            return moves.bind(eqn, self.arrays(args, f"a product of {x.dtype} to {result.dtype}"))
        if isinstance(w, PackedView) and not fits(w, contraction):
            return moves.bind(eqn, self.arrays(args, "a product that does not sum along its packed rows"))
        if (y := self._handler.multiply(jax.numpy.asarray(x), w, contraction, result.dtype)) is None:
            return moves.bind(eqn, [each.values() if isinstance(each, View) else each for each in args])
        self._products += 1
        return [y if jax.typeof(y).sharding.spec == result.sharding.spec else jax.reshard(y, result.sharding)]

    def _jit(self, eqn: JaxprEqn, args: Values) -> Values:
        def constrained(values: Values, shardings: Sequence[object]) -> Values:
            return [moves.constrained(each, own) for each, own in zip(values, shardings, strict=True)]

        results = self.run(eqn.params["jaxpr"], constrained(args, eqn.params["in_shardings"]))
        return constrained(results, eqn.params["out_shardings"])

    def _remat(self, eqn: JaxprEqn, args: Values) -> Values:
        options = {"policy": eqn.params["policy"], "prevent_cse": bool(np.any(eqn.params["prevent_cse"]))}
        return jax.checkpoint(functools.partial(self._to_arrays, eqn, eqn.params["jaxpr"], args), **options)()

    def _scan(self, eqn: JaxprEqn, args: Values) -> Values:
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        # How the parameters count these differs between JAX's versions.
        first_x = sum(moves.type_of(a).shape == b.shape for a, b in zip(eqn.invars, body.in_avals, strict=True))
        carried = sum(moves.type_of(a).shape == b.shape for a, b in zip(eqn.outvars, body.out_avals, strict=True))
        constants, start = args[: first_x - carried], self.arrays(args[first_x - carried : first_x], "a loop's carry")
        stacks = [self._unstacked(each, length) for each in args[first_x:]]

        def step(carry: list[jax.Array], members: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            xs = [as_value(member) for (_, as_value), member in zip(stacks, members, strict=True)]
            results = self._to_arrays(eqn, body, [*constants, *carry, *xs])
            return results[:carried], results[carried:]

        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        carry, ys = lax.scan(step, start, [stack for stack, _ in stacks], **options)
        return carry + ys

    def _unstacked(self, value: Value, length: int) -> tuple[jax.Array, Callable[[jax.Array], Value]]:
        if isinstance(value, View) and (members := value.members(0, length)):
            return members[0], lambda member: moves.without_axis(members[1](member), 0)
        return self.arrays([value], "a scan along its rows")[0], lambda member: member

    def _while(self, eqn: JaxprEqn, args: Values) -> Values:
        first = eqn.params["cond_nconsts"]
        second = first + eqn.params["body_nconsts"]
        return lax.while_loop(
            lambda carry: self._to_arrays(eqn, eqn.params["cond_jaxpr"], [*args[:first], *carry])[0],
            lambda carry: self._to_arrays(eqn, eqn.params["body_jaxpr"], [*args[first:second], *carry]),
            self.arrays(args[second:], "a loop's carry"),
        )

    def _cond(self, eqn: JaxprEqn, args: Values) -> Values | None:
        if "branches_platforms" in eqn.params:
            return None
        branches = [functools.partial(self._to_arrays, eqn, each, args[1:]) for each in eqn.params["branches"]]
        return lax.switch(args[0], branches)

    def _custom_derivative(self, eqn: JaxprEqn, args: Values) -> Values | None:
        """The result is the converted function's, and the derivative stays the user's own."""
        if eqn.effects:
            return None
        products = self._products
        results = self.run(eqn.params["call_jaxpr"], [moves.frozen(each) for each in args])
        originals = moves.bind(eqn, [each.values() if isinstance(each, View) else each for each in args])

        def joined(result: Value, original: jax.Array) -> Value:
            if isinstance(result, View):
                return result.through(lambda values: straight_through(values, original))
            is_converted = self._products > products and original.dtype in WIDE_DTYPES
            return straight_through(result, original) if is_converted else original

        return list(map(joined, results, originals))

    def _shard_map(self, eqn: JaxprEqn, args: Values) -> Values:
        mesh = eqn.params["mesh"]

        def sharded(value: Value, spec: jax.P) -> ShardMapOperand[Value]:
            if isinstance(value, View) and (shards := value.sharded(jax.NamedSharding(mesh, spec))):
                return shards
            return self.arrays([value], "a shard_map that cuts its blocks")[0], spec, lambda shard: shard

        operands, specs, makers = zip(*map(sharded, args, eqn.params["in_specs"]), strict=True)

        def body(*shards: PyTree) -> tuple[jax.Array, ...]:
            values = [as_value(shard) for as_value, shard in zip(makers, shards, strict=True)]
            return tuple(self._to_arrays(eqn, eqn.params["jaxpr"], values))

        options = {"axis_names": eqn.params["newly_manual_axes"], "check_vma": eqn.params["check_vma"]}
        return jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=eqn.params["out_specs"], **options)(*operands)

    def _to_arrays(self, eqn: JaxprEqn, program: Jaxpr | ClosedJaxpr, args: Values) -> list[jax.Array]:
        return self.arrays(self.run(program, args), f"the result of a {eqn.primitive.name}")


def _is_ours(eqn: JaxprEqn) -> bool:
    """Its products are a reference's, or a derivative's."""
    files = (each.debug_info.func_filename for each in jaxprs_in_params(eqn.params))
    return any(file and pathlib.Path(file).is_relative_to(_PACKAGE) for file in files)
