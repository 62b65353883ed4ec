"""Runs a program on real tensors: finds or makes an executable for their shapes, or for their bucket."""

import contextlib
import contextvars
import dataclasses
import math
import threading
from collections.abc import Callable, Hashable, Sequence

from jax.tree_util import PyTreeDef
from torch import Tensor

from torch_bridge.runtime import buckets
from torch_bridge.runtime.buckets import ExactRows, Shape
from torch_bridge.runtime.cache import Cache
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
    """

    key: str
    output_shapes: Sequence[Shape]


class Call:
    """A program and its inputs, and their shapes at other numbers of rows."""

    def __init__(self, program: Program, tensors: Sequence[Tensor]) -> None:
        if len(devices := {t.device for t in tensors}) != 1:
            raise RuntimeError(
                f"{program} got tensors on {sorted(map(str, devices))}; pass at least one, and all on one device"
            )
        self.program, self.tensors, self.shapes = program, list(map(plain, tensors)), [tuple(t.shape) for t in tensors]
        self.leading = buckets.shared_leading(self.shapes, program.has_rows, program.row_rank)

    def with_rows(self, rows: int) -> list[Shape]:
        return buckets.with_leading(self.shapes, self.program.has_rows, self.leading, buckets.flat(self.leading, rows))

    def key(self, shapes: Sequence[Shape]) -> str:
        """A string, which remembers its hash."""
        return f"{self.program.name} {self.tensors[0].device} {[t.dtype for t in self.tensors]} {shapes}"


plans: Cache[Plan] = Cache(16384)
executables: Cache[Executable] = Cache(1024)
warm_ups: list[Callable[[Call], None]] = []  # While there is one, it compiles ahead for each new call with rows.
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
    return executable.structure, executable(list(map(plain, tensors)), plan.output_shapes)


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
        exact = exact_rows(call.key(call.with_rows(-1)))
        if warm_ups:
            warm_ups[-1](call)
            exact.close()
        size = exact.rows_to_compile(rows)
        with contextlib.suppress(RuntimeError):  # Raised again below, with the caller's own shapes in its message.
            key, executable = _executable(call, call.with_rows(size))
            has_rows = call.program.outputs_have_rows(executable.structure)
            flat = buckets.flat(call.leading, size)
            outputs = buckets.with_leading(executable.output_shapes, has_rows, flat, call.leading)
            return Plan(key, outputs), executable
    key, executable = _executable(call, call.shapes)
    return Plan(key, executable.output_shapes), executable


def _executable(call: Call, shapes: Sequence[Shape]) -> tuple[str, Executable]:
    key = call.key(shapes)
    if (executable := executables.get(key)) is None:
        executable = executables.put(key, Executable(call.program, call.tensors, shapes).load(call.tensors))
    return key, executable
