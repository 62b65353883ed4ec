"""Runs the suites, stores their results, and renders the page of figures."""

import dataclasses
import functools
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

from benchmarks import results, runner
from benchmarks.report import chart, page, targets
from benchmarks.suites import SUITES, Suite

STORED = Path(__file__).parents[1] / "docs" / "benchmarks.json"


def main(
    suites: Annotated[list[str] | None, typer.Argument(help=f"Any of: {', '.join(SUITES)}. By default all.")] = None,
    output: Annotated[Path, typer.Option(help="The JSON file, in which these suites' results are replaced.")] = STORED,
    jobs: Annotated[int, typer.Option(min=1, help="How many suites may compile at once. One is timed at a time.")] = 1,
    commit: Annotated[str | None, typer.Option(help="The commit to record. By default git's HEAD.")] = None,
    render_only: Annotated[bool, typer.Option(help="Measure nothing, and only make the page from the JSON.")] = False,
) -> None:
    """Times jaxq and its peers. Writes the JSON, and the page and charts beside it, and prints the targets."""
    if unknown := set(suites or ()) - set(SUITES):
        raise typer.BadParameter(f"no suite is called {unknown.pop()!r}")
    if render_only and not output.exists():
        raise typer.BadParameter(f"{output} does not exist, so there is nothing to render")
    chosen = {name: SUITES[name] for name in suites or SUITES}
    failed = [] if render_only else _measure(chosen, output, jobs, commit or _head())
    if stored := results.read(output):
        output.with_suffix(".md").write_text(page.render(stored), "utf-8")
        chart.plot_speed(stored, output.with_name("speed.png"))
        chart.plot_losses(stored, output.with_name("training.png"))
        Console().print(targets.table(stored))
    if failed:
        raise SystemExit(f"These suites failed, and keep their earlier results: {' '.join(failed)}")


def _measure(suites: Mapping[str, Suite], output: Path, most: int, commit: str) -> list[str]:
    """Stores each suite's results as it ends, and returns the names of those that failed."""
    if any(each.gigabytes for each in suites.values()) and not torch.cuda.is_available():
        raise typer.BadParameter("every suite but checkpoint needs an NVIDIA GPU, and a torch that can use it")
    gigabytes = torch.cuda.get_device_properties(0).total_memory / 2**30 if torch.cuda.is_available() else 1
    jobs = {
        name: runner.Job(functools.partial(suite.run, commit), suite.gigabytes / gigabytes)
        for name, suite in suites.items()
    }
    output.parent.mkdir(parents=True, exist_ok=True)
    stored, failed = results.read(output), []
    for name, record, seconds in runner.run(jobs, most):
        if record is None:
            failed.append(name)
        elif record.rows:  # There are none if its peer is not installed.
            stored[name] = dataclasses.replace(record, seconds=round(seconds))
            results.write(stored, output)
        print(f"== {name}: {f'{len(record.rows)} rows' if record else 'FAILED'} after {seconds:.0f} s", flush=True)
    return failed


def _head() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--short", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


if __name__ == "__main__":
    typer.run(main)
