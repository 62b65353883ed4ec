"""What the commands share. Markup is off, so that names and paths stay text."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

import jaxq

Item = TypeVar("Item")

output = Console(markup=False, emoji=False, highlight=False)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True)


class UsageError(Exception):
    """Bad input, shown without a traceback."""


def table(labels: list[str], figures: list[str]) -> Table:
    columns = [Column(name, overflow="fold") for name in labels]
    columns += [Column(name, justify="right", overflow="fold") for name in figures]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)


def printable(text: str) -> str:
    """With control characters spelled out, so that a file's text cannot drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@contextlib.contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[], None]]:
    """A function that advances it by one."""
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task(description, total=total)
        yield lambda: progress.advance(task)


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
