"""What the commands share. Markup is off, so that names and paths stay text."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Protocol, TypeVar

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

import jaxq
from jaxq.formats.typing import PyTree

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 5

output = Console(markup=False, emoji=False, highlight=False)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True)


class UsageError(Exception):
    """Bad input, shown without a traceback."""


class Advance(Protocol):
    def __call__(self, amount: int = 1, /) -> None: ...


def table(labels: list[str], figures: list[str]) -> Table:
    columns = [Column(name, overflow="fold") for name in labels]
    columns += [Column(name, justify="right", overflow="fold") for name in figures]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)


def printable(text: str) -> str:
    """With control characters spelled out, so that a file's text cannot drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@contextlib.contextmanager
def progress_bar(description: str, total: int) -> Iterator[Advance]:
    """A bar on a terminal. In a log, a line every few seconds."""
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task, last_line = progress.add_task(description, total=total), time.monotonic()

        def advance(amount: int = 1, /) -> None:
            nonlocal last_line
            progress.advance(task, amount)
            if not errors.is_terminal and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                errors.print(f"{description}: {progress.tasks[0].percentage:.0f}%")
                last_line = time.monotonic()

        yield advance


@contextlib.contextmanager
def reporting(description: str) -> Iterator[Callable[[int, int], None]]:
    """A `progress_bar` for work that tells how many steps are done, and of how many."""
    with progress_bar(description, 100) as advance:
        shown = 0

        def report(done: int, total: int) -> None:
            nonlocal shown
            advance(100 * done // total - shown)
            shown = 100 * done // total

        yield report


@contextlib.contextmanager
def notes() -> Iterator[None]:
    """Each fall back from GPTQ is said once, as a plain line."""
    said, show_others = set[str](), warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: PyTree) -> None:
        if category is not jaxq.calibration.FallbackWarning:
            show_others(message, category, *place)
        elif str(message) not in said:
            said.add(str(message))
            errors.print(printable(f"Note: {message}."), soft_wrap=True)

    with warnings.catch_warnings(action="always", category=jaxq.calibration.FallbackWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield


@contextlib.contextmanager
def calibrating() -> Iterator[None]:
    """With `notes`, and the bridge's refusals as bad input."""
    try:
        with notes():
            yield
    except RuntimeError as error:
        if type(error) is not RuntimeError:
            raise
        raise UsageError(str(error)) from error


def track(items: Collection[Item], description: str) -> Iterator[Item]:
    with progress_bar(description, len(items)) as advance:
        for item in items:
            yield item
            advance()


def parse_format(name: str) -> jaxq.Format:
    """A format's name, which may end in a scale rule: mxfp8:floor."""
    base, _, rule = name.partition(":")
    try:
        format = jaxq.get_format(base)
        return dataclasses.replace(format, name=name, rule=rule or format.rule)
    except ValueError as error:
        raise UsageError(str(error)) from error


def parse_formats(text: str) -> dict[str, jaxq.Format | None]:
    formats: dict[str, jaxq.Format | None] = {}
    for pattern, _, name in (each.strip().rpartition("=") for each in text.split(",")):
        formats.setdefault(pattern or "*", None if name == "none" else parse_format(name))
    return formats
