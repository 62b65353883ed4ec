"""The record of the last time that the whole suite passed on a GPU, since nothing else runs the kernels' PTX.

`python -m tests.gpu_record` prints a notice if their sources have changed since. `make test` on a GPU adds `--write`.
"""

import datetime
import hashlib
import importlib.metadata
import json
import pathlib
import platform
import sys

import jax

ROOT = pathlib.Path(__file__).parents[1]
RECORD = ROOT / "tests/gpu_record.json"
# What is traced into kernels, or chooses their tiles.
SOURCES = "formats/*.py", "gpu/**/*.py", "ops/*/**/*.py", "ops/**/*.csv", "runtime/groups.py", "runtime/private_jax.py"


def digest(package=ROOT / "jaxq"):
    paths = sorted({path for pattern in SOURCES for path in package.glob(pattern) if path.name != "api.py"})
    contents = [(path.relative_to(package).as_posix(), path.read_text(encoding="utf-8")) for path in paths]
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def notice(record, sources):
    if record is None:
        return f"notice: no pass on a GPU is on record; run `make test` on one, and commit {RECORD.name}"
    if record["sources"] == sources:
        return None
    return (
        f"notice: the kernels have changed since they last passed on a GPU ({record['device']}, {record['date']}); "
        f"run `make test` on one, and commit {RECORD.name}"
    )


def write():
    device = jax.devices("gpu")[0]
    record = {
        "date": datetime.date.today().isoformat(),
        "device": device.device_kind,
        "cuda": " ".join(device.client.platform_version.split()),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("jax", "torch")},
        "sources": digest(),
    }
    RECORD.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    if sys.argv[1:] == ["--write"]:
        write()
    else:
        record = json.loads(RECORD.read_text()) if RECORD.exists() else None
        print(notice(record, digest()) or "The kernels are those that last passed on a GPU.")
