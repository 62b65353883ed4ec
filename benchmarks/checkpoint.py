"""How fast checkpoints load, and how much memory reading and converting them take."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.torch
import torch

import jaxq
from benchmarks.measurement import ROUNDS, Count, Row, require
from benchmarks.runner import alone

LOADING, CONVERTING, GROWTH = "checkpoints, loading to the CPU", "checkpoints, converting", "checkpoints, growth"
UPLOADING, COPYING = "checkpoints, loading to the GPU", "checkpoints, loading to the CPU without mmap"
READING = "checkpoints, reading one tensor at a time"
_SHAPE = (2048, 4096)
_WEIGHTS = 32
_PAGE = 4096
_PEAK_MEMORY = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""
_CONVERT = "import jaxq.cli; jaxq.cli.main()"
_READ = """
import sys, jaxq
for value in jaxq.load(sys.argv[1]).values():
    value.block_until_ready()
"""


def measure_uploads() -> Iterator[Row]:
    yield from _loading_speeds(UPLOADING, "cuda", mmap=False)


def measure() -> Iterator[Row | Count]:
    with jax.default_device("cpu"):
        yield from _loading_speeds(LOADING, "cpu", mmap=True)
        yield from _loading_speeds(COPYING, "cpu", mmap=False)
    yield from _peaks()


def _peaks() -> Iterator[Count]:
    weight = _weight()
    peaks: dict[str, dict[tuple[int, int], float]] = {CONVERTING: {}, READING: {}}
    with tempfile.TemporaryDirectory() as name:
        source, converted = Path(name) / "source", Path(name) / "converted"
        for shards, each in ((2, 4), (20, 4), (2, 16), (1, 8), (1, 80)):
            tensors = {f"{index}.weight": weight for index in range(shards * each)}
            jaxq.save(tensors, source, max_shard_bytes=each * weight.nbytes)
            for group, program in (
                (CONVERTING, (_CONVERT, "convert", source, converted, "--format", "fp8_row", "--force")),
                (READING, (_READ, source)),
            ):
                peaks[group][shards, each] = peak = _peak_megabytes(*program)
                yield Count(group, f"peak MB for {shards} x {each * weight.nbytes / 1e6:.0f} MB", peak)
    for group, work in ((CONVERTING, "converting"), (READING, "reading")):
        yield Count(GROWTH, f"{work} ten times as many shards", peaks[group][20, 4] / peaks[group][2, 4])
        yield Count(GROWTH, f"{work} one file of ten times the size", peaks[group][1, 80] / peaks[group][1, 8])


def _weight() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_SHAPE, np.float32).astype(jnp.bfloat16)


def _loading_speeds(group: str, device: str, *, mmap: bool) -> Iterator[Row]:
    for format, size in itertools.product(("bf16", "fp8_128x128", "nvfp4"), (1, 8)):
        matrix = np.tile(_weight(), (size, 1))
        value = matrix if format == "bf16" else jaxq.quantize(matrix, format)
        with tempfile.TemporaryDirectory() as folder:
            jaxq.save({f"{index}.weight": value for index in range(_WEIGHTS // size)}, folder)
            work = f"{format}, {_WEIGHTS // size} of {len(matrix)}x{matrix.shape[1]}"
            yield _loading(group, work, Path(folder) / "model.safetensors", device, mmap)


def _loading(group: str, work: str, file: Path, device: str, mmap: bool) -> Row:
    contestants: dict[str, Callable[[], Mapping[str, object]]] = {
        "ours": lambda: _load(file, mmap),
        "peer": lambda: {name: t.to(device, copy=True) for name, t in safetensors.torch.load_file(file).items()},
    }
    ours, theirs = (contestant() for contestant in contestants.values())
    stored = theirs.get("0.weight_packed", theirs.get("0.weight"))
    assert isinstance(stored, torch.Tensor)
    require(
        np.array_equal(
            np.asarray(jax.tree.leaves(ours["0.weight"])[0]).view(np.uint8), stored.view(torch.uint8).cpu().numpy()
        ),
        work,
    )
    del ours, theirs
    times: dict[str, list[float]] = {name: [] for name in contestants}
    with alone():
        for _, (name, contestant) in itertools.product(range(ROUNDS), contestants.items()):
            start = time.perf_counter()
            loaded = contestant()
            times[name].append(1e6 * (time.perf_counter() - start))
            del loaded
    return Row(group, work, statistics.median(times["ours"]), "load_file and a copy", statistics.median(times["peer"]))


def _load(file: Path, mmap: bool) -> Mapping[str, object]:
    tensors = jax.block_until_ready(dict(jaxq.load(file, mmap=mmap)))
    if mmap:  # Mapping alone reads nothing, so touch every page.
        for leaf in jax.tree.leaves(tensors):
            np.asarray(leaf).reshape(-1).view(np.uint8)[::_PAGE].max()
    return tensors


def _peak_megabytes(program: str, *arguments: str | Path) -> float:
    command = [sys.executable, "-c", _PEAK_MEMORY + program, *arguments]
    done = subprocess.run(
        command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True, check=True
    )
    return int(done.stdout.split()[-1]) * 1024 / 1e6
