"""Runs each job in a process of its own, several at once, and stops the others while one of them reads a clock.

Most of a suite's time goes to compiling, which needs a core and no quiet. A process of its own also gives the GPU's
memory back, keeps the profiler from slowing the next suite's launches, and fails alone.
"""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Generic, TypeVar

Result = TypeVar("Result")

_PAUSE, _RESUME = "pause", "resume"
_SECONDS_TO_DRAIN = 0.1  # The GPU still runs what a stopped process has queued.
_SECONDS_TO_EXIT = 30

_parent: Connection | None = None


@dataclasses.dataclass(frozen=True)
class Job(Generic[Result]):
    """`share` is how much of the GPU's memory it may take. With all of it, nothing runs beside it."""

    function: Callable[[], Result]
    share: float


def run(jobs: Mapping[str, Job[Result]], most: int) -> Iterator[tuple[str, Result | None, float]]:
    """Each job's name, result and seconds, as it ends. The result of one that failed is None."""
    waiting, running = sorted(jobs, key=lambda name: -jobs[name].share), dict[Connection, _Child]()
    try:
        while waiting or running:
            for name in list(waiting):
                taken = sum(jobs[each.name].share for each in running.values())
                if not running or (len(running) < most and taken + jobs[name].share <= 1):
                    child = _Child(name, jobs[name].function)
                    running[child.connection] = child
                    waiting.remove(name)
            for child in [running[each] for each in wait(list(running)) if isinstance(each, Connection)]:
                if (message := child.receive()) == _PAUSE:
                    _lend_the_machine(child, [each for each in running.values() if each is not child])
                else:
                    running.pop(child.connection).end(_SECONDS_TO_EXIT)
                    yield child.name, message, time.monotonic() - child.start  # type: ignore[misc]
    finally:
        for child in running.values():
            child.end(0)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """No other job runs inside it. Outside a job, and inside itself, it does nothing."""
    global _parent
    if (parent := _parent) is None:
        yield
        return
    parent.send(_PAUSE)
    parent.recv()
    _parent = None
    try:
        yield
    finally:
        _parent = parent
        parent.send(_RESUME)


class _Child:
    def __init__(self, name: str, function: Callable[[], object]) -> None:
        self.name, self.start = name, time.monotonic()
        self.connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(target=_work, args=(function, theirs), name=name)
        self._process.start()
        theirs.close()

    def receive(self) -> object:
        """None, if it has died."""
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            return None

    def signal(self, number: int) -> None:
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, number)

    def end(self, patience: float) -> None:
        self._process.join(patience)
        self._process.kill()
        self._process.join()
        self.connection.close()


def _work(function: Callable[[], object], parent: Connection) -> None:
    global _parent
    _parent = parent
    parent.send(function())


def _lend_the_machine(child: _Child, others: list[_Child]) -> None:
    with contextlib.ExitStack() as stopped, contextlib.suppress(ConnectionError):
        for each in others:
            each.signal(signal.SIGSTOP)
            stopped.callback(each.signal, signal.SIGCONT)
        time.sleep(_SECONDS_TO_DRAIN if others else 0)
        child.connection.send(_PAUSE)
        child.receive()
