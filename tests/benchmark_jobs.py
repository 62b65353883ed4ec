"""Jobs for the benchmarks' runner. They stand apart so that their processes import little."""

import os
import time

from benchmarks.runner import alone


def tick(file, stop):
    """Grows a file until another appears."""
    while not stop.exists():
        with file.open("a") as opened:
            opened.write(".")
        time.sleep(0.002)
    return "stopped"


def _growth(file, wait):
    before = file.stat().st_size
    time.sleep(wait)
    return file.stat().st_size - before


def watch(file, stop):
    """How much the file grows while this job is alone. It returns only once the file grows again."""
    while not file.exists():
        time.sleep(0.01)
    with alone(), alone():
        growth = _growth(file, 0.2)
    while not _growth(file, 0.01):
        pass
    stop.touch()
    return growth


def die_alone(stop):
    with alone():
        stop.touch()
        os._exit(1)


def span():
    start = time.time()
    time.sleep(0.2)
    return start, time.time()
