"""Runs a program on real tensors: finds or makes an executable for their shapes, or for their bucket."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Sequence

from jax.tree_util import PyTreeDef
from torch import Tensor

from torch_bridge.runtime import buckets
from torch_bridge.runtime.buckets import Shape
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


plans: Cache[Plan] = Cache(16384)
executables: Cache[Executable] = Cache(1024)
_exact_rows: Cache[set[int]] = Cache(4096)
_cold_path = threading.RLock()


def run(program: Program, tensors: Sequence[Tensor]) -> tuple[PyTreeDef, list[Tensor]]:
    """The result's structure and its leaves: new, contiguous tensors. The inputs may be overwritten at once."""
    refuse_forked_process()
    signature = (program, *[(t.shape, t.dtype, t.device) for t in tensors])
    plan = plans.get(signature)
    executable = None if plan is None else executables.get(plan.key)
    if plan is None or executable is None:
        with _cold_path:
            plan, executable = _make_plan(program, tensors)
            plans.put(signature, plan)
    return executable.structure, executable(list(map(plain, tensors)), plan.output_shapes)


def _make_plan(program: Program, tensors: Sequence[Tensor]) -> tuple[Plan, Executable]:
    if len(devices := {t.device for t in tensors}) != 1:
        raise RuntimeError(
            f"{program} got tensors on {sorted(map(str, devices))}; pass at least one, and all on one device"
        )
    shapes = [tuple(t.shape) for t in tensors]
    leading = buckets.shared_leading(shapes, program.has_rows, program.row_rank)
    if (rows := math.prod(leading)) > 1:
        family = _key(program, tensors, buckets.with_leading(shapes, program.has_rows, leading, (-1,)))
        exact = _exact_rows.get(family) or _exact_rows.put(family, set())
        # The rank stays, since a per-tensor scale has it too.
        flat = (*(1,) * (len(leading) - 1), buckets.rows_to_compile(rows, exact))
        flat_shapes = buckets.with_leading(shapes, program.has_rows, leading, flat)
        with contextlib.suppress(RuntimeError):  # Raised again below, with the caller's own shapes in its message.
            key, executable = _executable(program, tensors, flat_shapes)
            outputs = buckets.with_leading(executable.output_shapes, program.outputs_have_rows, flat, leading)
            return Plan(key, outputs), executable
    key, executable = _executable(program, tensors, shapes)
    return Plan(key, executable.output_shapes), executable


def _executable(program: Program, tensors: Sequence[Tensor], shapes: Sequence[Shape]) -> tuple[str, Executable]:
    key = _key(program, tensors, shapes)
    return key, executables.get(key) or executables.put(key, Executable(program, list(map(plain, tensors)), shapes))


def _key(program: Program, tensors: Sequence[Tensor], shapes: Sequence[Shape]) -> str:
    """A string, which remembers its hash."""
    return f"{program.name} {tensors[0].device} {[t.dtype for t in tensors]} {shapes}"
