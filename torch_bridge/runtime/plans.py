"""Runs a program on real tensors: finds or makes an executable for their shapes, or for their bucket."""

import contextlib
import contextvars
import dataclasses
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from jax.tree_util import PyTreeDef
from torch import Tensor

from torch_bridge.runtime import buckets
from torch_bridge.runtime.buckets import ExactRows, Shape
from torch_bridge.runtime.cache import Cache
from torch_bridge.runtime.calls import Call, Specialization
from torch_bridge.runtime.devices import refuse_forked_process
from torch_bridge.runtime.executable import Executable
from torch_bridge.runtime.program import Program
from torch_bridge.runtime.transfer import plain


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one combination of shapes runs.

    Attributes:
        key: Finds the executable, which many plans may share.
        output_shapes: What the caller gets: the first elements of what the executable writes.
        extents: Its last input, if it is told how many rows are real.
    """

    key: str
    output_shapes: Sequence[Shape]
    extents: Sequence[Tensor] = ()


class WarmUp(NamedTuple):
    """While there is one, each new call with rows is compiled ahead for these buckets."""

    sizes: Sequence[int]
    compile: Callable[[Sequence[int], Call], None]


plans: Cache[Plan] = Cache(16384)
executables: Cache[Executable] = Cache(1024)
warm_ups: list[WarmUp] = []
has_warmed_up = False
observer: contextvars.ContextVar[Callable[[Plan, Executable, Sequence[Tensor]], None] | None]
observer = contextvars.ContextVar("observer", default=None)
_exact_rows: Cache[ExactRows] = Cache(4096)
_cold_path = threading.RLock()


def run(program: Program, tensors: Sequence[Tensor]) -> tuple[PyTreeDef, list[Tensor]]:
    """The result's structure and its leaves: new, contiguous tensors. The inputs may be overwritten at once."""
    signature = (program, *[(t.shape, t.dtype, t.device) for t in tensors])
    if (found := _find(signature)) is None:
        with _cold_path:
            found = _make_plan(Call(program, tensors))
            plans.put(signature, found[0])
    plan, executable = found
    if (observe := observer.get()) is not None:
        observe(plan, executable, tensors)
    return executable.structure, executable([*map(plain, tensors), *plan.extents], plan.output_shapes)


def _find(signature: Hashable) -> tuple[Plan, Executable] | None:
    refuse_forked_process()
    plan = plans.get(signature)
    executable = None if plan is None else executables.get(plan.key)
    return None if plan is None or executable is None else (plan, executable)


def exact_rows(family: Hashable) -> ExactRows:
    """Those of all calls that differ only in their rows."""
    return _exact_rows.get(family) or _exact_rows.put(family, ExactRows())


def _make_plan(call: Call) -> tuple[Plan, Executable]:
    if (rows := math.prod(call.leading)) > 1:
        exact = exact_rows(call.with_rows(-1).key)
        if warm_ups:
            warm_ups[-1].compile(warm_ups[-1].sizes, call)
            exact.close()
        size = exact.rows_to_compile(rows)
        extents = [call.extent(rows, size)] if call.has_extent(size) and not exact.admits(rows) else []
        specialization = call.in_bucket(size) if extents else call.with_rows(size)
        with contextlib.suppress(RuntimeError):  # Raised again below, with the caller's own shapes in its message.
            executable = _executable(specialization)
            has_rows = call.program.outputs_have_rows(executable.structure)
            flat = buckets.flat(call.leading, size)
            outputs = buckets.with_leading(executable.output_shapes, has_rows, flat, call.leading)
            return Plan(specialization.key, outputs, extents), executable
    executable = _executable(call.as_it_is())
    return Plan(call.as_it_is().key, executable.output_shapes), executable


def _executable(specialization: Specialization) -> Executable:
    key = specialization.key
    return executables.get(key) or executables.put(key, Executable(*specialization).load(specialization.samples))
