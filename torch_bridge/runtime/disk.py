"""Keeps compiled programs between processes.

JAX's persistent cache finds a program by its lowered text, and so spares neither tracing nor lowering. Here one of our
own ops is found by its name, since its sources are part of the key.
"""

import contextlib
import functools
import gzip
import hashlib
import importlib.metadata
import os
import pickle
import platform
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import serialize_executable
from jax.tree_util import PyTreeDef

import jaxq
from torch_bridge.runtime.program import Aval, Program
from torch_bridge.runtime.typing import CStruct

_SUFFIX = ".jaxq-program"
_UNUSED_SECONDS = 30 * 24 * 3600
_OPTIONS = tuple(jax.config.values)  # Tracing adds more, which a process that only loads would lack.
_VARIABLES = "JAX_", "JAXQ_TRITON", "XLA_FLAGS", "MOSAIC_", "TRITON_"


def _sources() -> str:
    packages = Path(jaxq.__file__).parent, Path(__file__).parents[1]
    paths = sorted(path for each in packages for kind in ("*.py", "*.csv") for path in each.rglob(kind))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()


_IMPORTED_SOURCES = _sources()


class Entry(NamedTuple):
    structure: PyTreeDef
    outputs: Sequence[Aval]
    serialized: tuple[bytes, PyTreeDef, PyTreeDef]
    temporary_size: int

    def load(self, device: jax.Device) -> jax.stages.Compiled | None:
        with contextlib.suppress(Exception):  # XLA has many ways to refuse it.
            compiled = serialize_executable.deserialize_and_load(*self.serialized, device.client, [device])
            if _temporary_size(compiled) == self.temporary_size:  # A recording relies on that.
                return compiled
        return None


def path_for(program: Program, inputs: Sequence[Aval], device: jax.Device, *, is_recorded: bool) -> Path | None:
    """None if the program is not to be kept."""
    if (folder := _folder()) is None or not program.outlives_process:
        return None
    values = jax.config.values
    facts = _installation(device), [values[name] for name in _OPTIONS], program.name, inputs, is_recorded
    return folder / f"{hashlib.sha256(repr(facts).encode()).hexdigest()}{_SUFFIX}"


def read(path: Path) -> Entry | None:
    with contextlib.suppress(Exception):  # It is missing, or fails gzip's checksum.
        entry = Entry(*pickle.loads(gzip.decompress(path.read_bytes())))
        with contextlib.suppress(OSError):
            path.touch()
        return entry
    return None


def write(path: Path, structure: PyTreeDef, outputs: Sequence[Aval], compiled: jax.stages.Compiled) -> None:
    if _sources() != _IMPORTED_SOURCES:  # Kernels are imported late, so this process may hold parts of two versions.
        return
    with contextlib.suppress(Exception):  # The disk may be full or read-only, and callbacks cannot be serialized.
        entry = structure, outputs, serialize_executable.serialize(compiled), _temporary_size(compiled)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        (partial := path.with_stem(uuid.uuid4().hex)).write_bytes(gzip.compress(pickle.dumps(entry), 1))
        partial.replace(path)
        _delete_unused(path.parent)


def _folder() -> Path | None:
    chosen = os.environ.get("JAXQ_CACHE", "")
    settings = jax.config.values
    if chosen.lower() == "off" or settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return None
    return Path(os.path.expanduser(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxq")))


@functools.cache
def _installation(device: jax.Device) -> str:
    """All that a compiled program depends on, and that stays as it is while a process runs."""
    if device.platform == "gpu":  # It tells XLA where the library is that its kernels call.
        with contextlib.suppress(ImportError):
            importlib.import_module("jax.experimental.mosaic.gpu")
    facts = (
        _IMPORTED_SOURCES,
        [importlib.metadata.version(name) for name in ("jax", "jaxlib", "ml_dtypes", "numpy")],
        sorted(each for each in os.environ.items() if each[0].startswith(_VARIABLES)),
        (device.client.platform_version, device.device_kind, device.id),
        device.core_count if device.platform == "gpu" else platform.node(),  # Another CPU may lack an instruction.
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@functools.cache
def _delete_unused(folder: Path) -> None:
    for path in folder.glob(f"*{_SUFFIX}"):
        if path.stat().st_mtime < time.time() - _UNUSED_SECONDS:
            path.unlink()


def _temporary_size(compiled: jax.stages.Compiled) -> int:
    memory: CStruct = compiled.memory_analysis()
    return memory.temp_size_in_bytes
