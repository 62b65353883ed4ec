"""What `benchmarks.json` holds: each suite's rows, and where and when they were measured."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from benchmarks.measurement import Count, Curve, Row


@dataclasses.dataclass(frozen=True)
class Record:
    """One run of a suite. `notes` are added by hand, to warn the page's readers; the next run has none."""

    machine: str
    date: str
    commit: str
    seconds: int | None
    notes: list[str]
    rows: list[Row | Count]

    @property
    def device(self) -> str:
        return self.machine.partition(",")[0]


@dataclasses.dataclass(frozen=True)
class Group:
    """The rows of some kinds of work, each with the run that it comes from."""

    found: list[tuple[Row | Count, Record]]

    @classmethod
    def of(cls, results: Mapping[str, Record], *names: str) -> Self:
        return cls([(row, run) for name in names for run in results.values() for row in run.rows if row.group == name])

    @property
    def rows(self) -> list[Row]:
        return [row for row, _ in self.found if isinstance(row, Row)]

    @property
    def counts(self) -> list[Count]:
        return [row for row, _ in self.found if isinstance(row, Count)]

    @property
    def notes(self) -> set[str]:
        return {note for _, run in self.found for note in run.notes}


def read(path: Path) -> dict[str, Record]:
    def kind(fields: Mapping[str, object]) -> type[Row | Count]:
        return Curve if "points" in fields else Count if "value" in fields else Row

    stored = json.loads(path.read_text()) if path.exists() else {}
    return {
        name: Record(**each | {"rows": [kind(row)(**row) for row in each["rows"]]}) for name, each in stored.items()
    }


def write(results: Mapping[str, Record], path: Path) -> None:
    path.write_text(json.dumps(results, indent=1, default=dataclasses.asdict) + "\n")
