"""What the commands print with. Markup is off, so that names and paths stay text."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

output = Console(markup=False, emoji=False, highlight=False)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True)


class UsageError(Exception):
    """Bad input, shown without a traceback."""


def table(labels: list[str], figures: list[str]) -> Table:
    columns = [Column(name, overflow="fold") for name in labels]
    columns += [Column(name, justify="right", overflow="fold") for name in figures]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
