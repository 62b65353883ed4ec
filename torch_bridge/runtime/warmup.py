"""Compiles ahead for every number of rows."""

import concurrent.futures
import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch

from torch_bridge.runtime import buckets, plans, shortcut
from torch_bridge.runtime.calls import Call
from torch_bridge.runtime.executable import Executable
from torch_bridge.runtime.typing import PyTree

if TYPE_CHECKING:
    from rich.progress import Progress

Result = TypeVar("Result")

_THREADS = 8  # Tracing holds the GIL, and cannot keep more compilers busy.


def warm_up(step: Callable[..., Result], /, *args: PyTree, max_rows: int = 8192, **kwargs: PyTree) -> Result:
    """Runs a step, and compiles each of its ops for every number of rows, so that later calls need not wait.

    Rows are the tokens of a whole batch. For a transformers model, the step may be `model.generate`.

    Args:
        step: What to run. It needs at least two rows, and the types, number of axes and autocast of later calls.
        *args: The step's arguments.
        max_rows: The most rows that a later call will have. Fewer shorten the warm-up.
        **kwargs: The step's keywords.

    Returns:
        `step(*args, **kwargs)`.

    Example:
        ```python
        model = torch_bridge.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 8)), "fp8_row")
        torch_bridge.warm_up(model, torch.randn(2, 32), max_rows=4)
        y = model(torch.randn(3, 32))  # No compile.
        ```
    """
    from rich.console import Console  # Slow to import.
    from rich.progress import Progress

    if not isinstance(max_rows, int) or max_rows < 1:
        raise RuntimeError(f"max_rows is {max_rows!r}; pass the most tokens that a batch will hold, 1 or more")
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter)) as progress:
        plans.warm_ups.append(own := plans.WarmUp(list(buckets.sizes(max_rows)), functools.partial(_compile, progress)))
        plans.has_warmed_up = True
        plans.plans.clear()  # Or calls that are warm already would go unseen.
        shortcut.shortcuts.clear()
        try:
            return step(*args, **kwargs)
        finally:
            plans.warm_ups.remove(own)


def _compile(progress: "Progress", sizes: Sequence[int], call: Call) -> None:
    missing = [each for each in map(call.in_bucket, sizes) if plans.executables.get(each.key) is None]
    if not missing:
        return
    task = progress.add_task(f"Compiling {call.program}", total=len(missing))
    traced = []
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        for specialization in missing:
            with contextlib.suppress(RuntimeError):  # A size that the op refuses is not used later, either.
                executable = Executable(*specialization)
                traced.append((specialization, executable))
                pool.submit(executable.prepare).add_done_callback(lambda _: progress.advance(task))
    # Only now, since a compiler that tries out kernels would break a recording.
    for specialization, executable in traced:
        samples = list(map(_at_most, specialization.samples, specialization.shapes))
        plans.executables.put(specialization.key, executable.load(samples))
    progress.remove_task(task)


def _at_most(t: torch.Tensor, shape: buckets.Shape) -> torch.Tensor:
    return t.detach().view(-1)[: math.prod(shape)]
