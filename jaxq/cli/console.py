"""What the commands share. Markup is off, so that names and paths stay text."""

import contextlib
import dataclasses
import time
from collections.abc import Collection, Iterator
from typing import Protocol, TypeVar

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

import jaxq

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
