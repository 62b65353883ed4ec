import dataclasses
import functools
import itertools

import pytest

from benchmarks import __main__ as command
from benchmarks import results, runner
from benchmarks.clock import busy_time
from benchmarks.measurement import Row
from benchmarks.report import page, targets
from benchmarks.report.tables import Line, Table, losses
from benchmarks.suites import SUITES, Suite
from tests import benchmark_jobs

STORED = results.read(command.STORED)


def record(*rows, notes=()):
    return results.Record("a card", "2026-01-01", "abc", 1, list(notes), list(rows))


def run(most, share=0.1, **jobs):
    jobs = {name: runner.Job(functools.partial(*call), share) for name, call in jobs.items()}
    return {name: result for name, result, _ in runner.run(jobs, most)}


def test_the_clock_counts_neither_gaps_nor_overlaps():
    assert busy_time([(20, 23), (0, 10), (6, 12), (7, 8)]) == 15


def test_others_stand_still_while_a_job_is_alone(tmp_path):
    files = tmp_path / "ticks", tmp_path / "stop"
    ended = run(2, ticking=(benchmark_jobs.tick, *files), watching=(benchmark_jobs.watch, *files))
    assert ended == {"ticking": "stopped", "watching": 0}


def test_others_go_on_when_a_job_dies_alone(tmp_path):
    files = tmp_path / "ticks", tmp_path / "stop"
    ended = run(2, ticking=(benchmark_jobs.tick, *files), dying=(benchmark_jobs.die_alone, files[1]))
    assert ended == {"ticking": "stopped", "dying": None}


@pytest.mark.parametrize(("most", "share"), [(1, 0.1), (2, 0.6)])
def test_jobs_wait_for_a_place_and_for_memory(most, share):
    first, second = run(most, share, first=(benchmark_jobs.span,), second=(benchmark_jobs.span,)).values()
    assert first[1] <= second[0]


def test_only_a_suite_that_gave_rows_replaces_its_results(tmp_path, monkeypatch):
    old, new = record(Row("g", "old", 1, "peer", 2), notes=["Noisy."]), record(Row("g", "new", 1, "peer", 3))
    ended = [("failed", None, 1.0), ("skipped", record(), 2.0), ("measured", new, 3.4)]
    monkeypatch.setattr(runner, "run", lambda jobs, most: ended)
    results.write({name: old for name, *_ in ended}, file := tmp_path / "results.json")
    assert command._measure({name: Suite(list, 0) for name, *_ in ended}, file, 1, "abc") == ["failed"]
    assert results.read(file) == {"failed": old, "skipped": old, "measured": dataclasses.replace(new, seconds=3)}


def test_a_table_sums_up_or_lists_and_points_to_notes():
    stored = {
        "one": record(Row("sweep", "small", 2, "peer", 1), Row("sweep", "large", 500, "peer", 4000), notes=["Noisy."]),
        "two": record(Row("model", "Llama", 4000, "bf16", 5000)),
    }
    lines = Line("all", "sweep"), Line("{} by two", "model", tokens=2), Line("absent", "not measured")
    table = Table("Title", "Text.", *lines, Line("no race", "sweep", has_peer=False))
    assert table.render(stored)[-1].splitlines()[2:4] == [
        "| all<sup>1</sup> | peer | 2.0 to 500 µs | 1.0 µs to 4.00 ms | **2.00** (0.50 to 8.00) |",
        "| Llama by two | bf16 | 500 tokens/s | 400 tokens/s | **1.25** |",
    ]
    lost = losses([table], stored).splitlines()[2:]
    assert lost == ["| all<sup>1</sup> | peer | **0.50** | 1 of 2, at worst small |"]


def test_the_page_is_what_the_stored_results_give():
    assert command.STORED.with_suffix(".md").read_text("utf-8") == page.render(STORED), "run with --render-only"


def test_every_suite_is_stored_and_every_row_is_shown():
    assert set(STORED) == set(SUITES)
    shown = itertools.chain(targets.TARGETS, *(line.groups for table in page.TABLES for line in table.lines))
    assert {row.group for each in STORED.values() for row in each.rows} == set(shown)
    assert targets.table(STORED).row_count == len(targets.TARGETS)
