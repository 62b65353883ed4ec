"""Takes several batches through a model together, a layer at a time, whatever its structure.

Each batch's forward pass has a thread, so that it can wait at a layer for the others. Only one thread runs at a time.
"""

import collections
import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import inspect
import queue
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from torch_bridge.runtime.typing import PyTree, TreeFunction

Arguments = tuple[PyTree, ...]
Visit = Callable[[nn.Module, list[Arguments]], TreeFunction]


@dataclasses.dataclass(frozen=True, eq=False)
class _Waiting:
    layer: nn.Module
    arguments: Arguments
    may_go_on: queue.SimpleQueue[bool]


class _Stopped(BaseException):
    """Ends a forward pass that is no longer needed."""


def in_lockstep(passes: Sequence[Callable[[], object]], layers: Sequence[nn.Module], visit: Visit) -> None:
    """Visits each layer that is called, with the arguments of all passes. The result stands in for it from then on.

    A layer cannot wait for its own second call, so those that have one are visited first.
    """
    stand_ins = {layer: visit(layer, calls) for layer, calls in _repeated_calls(passes, layers).items()}
    order, is_inference = {layer: number for number, layer in enumerate(layers)}, torch.is_inference_mode_enabled()
    reports: queue.SimpleQueue[_Waiting | BaseException | None] = queue.SimpleQueue()
    waiting, is_over = list[_Waiting](), threading.Event()

    def forward(layer: nn.Module, *args: PyTree, **kwargs: PyTree) -> PyTree:
        arguments = positional(layer, *args, **kwargs)
        if layer not in stand_ins:
            reports.put(own := _Waiting(layer, arguments, queue.SimpleQueue()))
            if is_over.is_set() or not own.may_go_on.get():
                raise _Stopped
        return stand_ins[layer](*arguments)

    def run(own_pass: Callable[[], object]) -> None:
        try:
            with torch.inference_mode(is_inference), torch.no_grad():
                own_pass()
            reports.put(None)
        except BaseException as error:
            reports.put(error)

    def await_report() -> None:
        if isinstance(report := reports.get(), BaseException):
            raise report
        waiting.extend([report] if report else [])

    with _intercepted(layers, forward), concurrent.futures.ThreadPoolExecutor(len(passes)) as threads:
        try:
            for own_pass in passes:
                threads.submit(run, own_pass)
                await_report()
            while waiting:  # Routing may have sent the passes to different layers.
                layer = min((each.layer for each in waiting), key=order.__getitem__)
                arrived = [each for each in waiting if each.layer is layer]
                stand_ins[layer] = visit(layer, [each.arguments for each in arrived])
                if len(stand_ins) == len(layers):
                    break
                for each in arrived:
                    waiting.remove(each)
                    each.may_go_on.put(True)
                    await_report()
        finally:
            is_over.set()
            while not reports.empty():  # After an interrupt.
                waiting.extend(each for each in [reports.get()] if isinstance(each, _Waiting))
            for each in waiting:
                each.may_go_on.put(False)


def _repeated_calls(
    passes: Sequence[Callable[[], object]], layers: Sequence[nn.Module]
) -> dict[nn.Module, list[Arguments]]:
    """All calls, on the unchanged model, of the layers that the first pass calls more than once."""
    counts = collections.Counter[nn.Module]()
    _watch(passes[:1], layers, lambda layer, _: counts.update([layer]))
    calls: dict[nn.Module, list[Arguments]] = {layer: [] for layer, count in counts.items() if count > 1}
    if calls:
        _watch(passes, list(calls), lambda layer, arguments: calls[layer].append(copy.deepcopy(arguments)))
    return calls


@torch.no_grad()
def _watch(
    passes: Sequence[Callable[[], object]], layers: Sequence[nn.Module], note: Callable[[nn.Module, Arguments], None]
) -> None:
    def hook(layer: nn.Module, args: Arguments, kwargs: dict[str, PyTree]) -> None:
        note(layer, positional(layer, *args, **kwargs))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        for own_pass in passes:
            own_pass()


def positional(layer: nn.Module, /, *args: PyTree, **kwargs: PyTree) -> Arguments:
    """A packed layer takes the same arguments, but may call them by other names."""
    return inspect.signature(type(layer).forward).bind(layer, *args, **kwargs).args[1:]


@contextlib.contextmanager
def _intercepted(layers: Sequence[nn.Module], forward: TreeFunction) -> Iterator[None]:
    """As accelerate does it, since a hook cannot keep a layer from running."""
    with contextlib.ExitStack() as undo:
        for layer in layers:
            attributes = vars(layer)
            if "forward" in attributes:
                undo.callback(attributes.update, forward=attributes["forward"])
            else:
                undo.callback(attributes.pop, "forward")
            attributes["forward"] = functools.partial(forward, layer)
        yield
