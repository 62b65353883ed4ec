"""Turns rows into Markdown tables, in the units that users think in."""

import statistics
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from benchmarks.measurement import Row
from benchmarks.results import Group, Record

Results = Mapping[str, Record]


class Line:
    """Some groups' rows. A label with `{}` lists each by its work, and any other label sums them up.

    With `tokens`, the number that the work yields, speeds are shown in place of times. A line without a peer compares
    with something that a user could not take instead, so it is never counted as a loss.
    """

    def __init__(self, label: str, *groups: str, tokens: int = 0, has_peer: bool = True) -> None:
        self.label, self.groups, self.tokens, self.has_peer = label, groups, tokens, has_peer

    def parts(self, results: Results) -> Iterator[tuple[str, Group]]:
        """For each row of a table: its label, which points to any notes, and what it shows."""
        if not (whole := Group.of(results, *self.groups)).found:
            return
        for part in [Group([each]) for each in whole.found] if "{}" in self.label else [whole]:
            numbers = ",".join(str(number) for number, note in numbered_notes(results) if note in part.notes)
            yield self.label.format(part.found[0][0].work) + (f"<sup>{numbers}</sup>" if numbers else ""), part

    def figure(self, times: Sequence[float]) -> str:
        if self.tokens:
            return _span([1e6 * self.tokens / each for each in times], "{:,.0f}".format) + " tokens/s"
        return _span(times, _duration)


class Table:
    """Of times or, with a `unit`, of counts, which have so many `digits` after the point."""

    def __init__(self, title: str, text: str, *lines: Line, unit: str | None = None, digits: int = 0) -> None:
        self.title, self.text, self.lines, self.unit, self.digits = title, text, lines, unit, digits

    def render(self, results: Results) -> list[str]:
        """Its paragraphs, of which there are none if nothing in it was measured."""
        parts = [(line, *each) for line in self.lines for each in line.parts(results)]
        if self.unit:
            header, show = ["work", self.unit], f"{{:.{self.digits}f}}".format
            rows = [[label, _span([each.value for each in part.counts], show)] for _, label, part in parts]
        else:
            header = ["work", "against", "jaxq", "peer", "speed ratio"]
            rows = [[label, *_times(line, part.rows)] for line, label, part in parts]
        return [f"### {self.title}", paragraph(self.text), markdown(header, rows)] if rows else []


def losses(tables: Iterable[Table], results: Results) -> str:
    """Each row of these tables in which a peer is faster at least once, with the worst first."""
    found = []
    for line in (line for table in tables for line in table.lines if line.has_peer):
        for label, part in line.parts(results):
            if lost := [row for row in part.rows if round(row.speedup, 2) < 1]:
                worst = min(lost, key=lambda row: row.speedup)
                cases = f"{len(lost)} of {len(part.rows)}, at worst {worst.work}" if len(part.rows) > 1 else "1 of 1"
                found.append((worst.speedup, [label, worst.peer, f"**{worst.speedup:.2f}**", cases]))
    return markdown(["work", "against", "least speed ratio", "cases lost"], [row for _, row in sorted(found)])


def numbered_notes(results: Results) -> list[tuple[int, str]]:
    return list(enumerate(sorted({note for each in results.values() for note in each.notes}), 1))


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 120, break_on_hyphens=False)


def _times(line: Line, rows: Sequence[Row]) -> list[str]:
    ratios = [row.speedup for row in rows]
    mean, spread = f"{statistics.geometric_mean(ratios):.2f}", _span(ratios, "{:.2f}".format)
    return [
        " or ".join(dict.fromkeys(row.peer for row in rows)),
        line.figure([row.ours_us for row in rows]),
        line.figure([row.peer_us for row in rows]),
        f"**{mean}**" + ("" if spread == mean else f" ({spread})"),
    ]


def _span(values: Sequence[float], show: Callable[[float], str]) -> str:
    low, high = show(min(values)), show(max(values))
    unit = "".join(high.partition(" ")[1:])
    return high if low == high else f"{low.removesuffix(unit)} to {high}"


def _duration(microseconds: float) -> str:
    value, unit = (microseconds, "µs") if microseconds < 999.5 else (microseconds / 1000, "ms")
    return f"{value:.{2 if value < 10 and unit == 'ms' else 1 if value < 100 else 0}f} {unit}"
