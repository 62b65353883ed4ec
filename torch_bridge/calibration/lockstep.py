"""Takes several batches through a model together, a layer at a time, whatever its structure.

Each batch's forward pass has a thread, so that it can wait at a layer for the others. Only one thread runs at a time.
"""

import concurrent.futures
import contextlib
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
    """Visits each layer that is called, with the arguments of all passes. The result stands in for it from then on."""
    order, stand_ins = {layer: number for number, layer in enumerate(layers)}, dict[nn.Module, TreeFunction]()
    reports: queue.SimpleQueue[_Waiting | BaseException | None] = queue.SimpleQueue()
    waiting, is_over = list[_Waiting](), threading.Event()

    def forward(layer: nn.Module, *args: PyTree, **kwargs: PyTree) -> PyTree:
        arguments = inspect.signature(type(layer).forward).bind(layer, *args, **kwargs).args[1:]
        if layer not in stand_ins:
            reports.put(own := _Waiting(layer, arguments, queue.SimpleQueue()))
            if is_over.is_set() or not own.may_go_on.get():
                raise _Stopped
        return stand_ins[layer](*arguments)

    def run(own_pass: Callable[[], object]) -> None:
        try:
            with torch.no_grad():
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
            # Any hook keeps torch's fused encoder from reading the weight and skipping the call.
            undo.enter_context(layer.register_forward_pre_hook(lambda *_: None))
        yield
