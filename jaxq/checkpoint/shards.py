"""The tensors of safetensors files, as they are stored.

The safetensors library parses and checks each header. Its NumPy reader lacks FP8 and FP4, so the bytes are read here.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import glob
import io
import json
import math
import mmap
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors

from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.location import Json, entry_point, is_present, read_index, resolve_source, series_of
from jaxq.formats.dtypes import BF16, E4M3, E5M2, E8M0

Span = tuple[int, int]

_LARGEST_HEADER = 100_000_000  # The format's limit.
_BYTES_PER_THREAD = 2**23  # Handing over less takes longer than reading it.
_THREADS = min(os.cpu_count() or 1, 8)  # One cannot copy from the page cache at the memory's speed.
ALIGNMENT = 64  # JAX on a CPU takes such memory without copying it.
DTYPES: dict[str, np.dtype] = {
    **{f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    **{"BOOL": np.dtype(bool), "C64": np.dtype(np.complex64), "BF16": BF16},
    **{"F8_E4M3": E4M3, "F8_E5M2": E5M2, "F8_E8M0": E8M0},
}
_READ_AS = DTYPES | {"F4": np.dtype(np.uint8)}
# One for each file, since a mapping keeps a descriptor open.
_MAPPINGS: weakref.WeakValueDictionary[tuple[Path, int, int, int], mmap.mmap] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Stored:
    """One tensor in one file.

    Attributes:
        name: Its name there.
        path: The file.
        header: Its entry in the file's header: `dtype`, `shape` and `data_offsets`.
        dtype: What it is read as. Packed FP4 is `uint8`.
        shape: Likewise, so for FP4 it counts bytes.
        start: Its first byte in the file.
        identity: Tells whether the file is still the one whose header was read.
        metadata: That of the file's header.
        is_shared: Whether an array on the CPU may use the file's own pages.
    """

    name: str
    path: Path
    header: Json
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int
    identity: tuple[int, int]
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    is_shared: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {self.name!r} {problem}")

    def read(self, rows: Span | None = None, columns: Span | None = None, leading: Sequence[Span] = ()) -> np.ndarray:
        """The tensor, or a window of its last two axes and those before, for which only the window's bytes are read."""
        is_window = rows or columns or leading
        shape, starts = self._runs(rows, columns, leading) if is_window else (self.shape, [self.start])
        buffer = _aligned(math.prod(shape) * self.dtype.itemsize)
        if buffer.size:
            runs = buffer.reshape(len(starts), -1)
            step = max(-(-runs.shape[1] // _THREADS), _BYTES_PER_THREAD)
            others = [
                _pool(os.getpid()).submit(
                    self._read_runs, [start + left for start in starts], runs[:, left : left + step]
                )
                for left in range(step, runs.shape[1], step)
            ]
            self._read_runs(starts, runs[:, :step])
            for other in others:
                other.result()
        return buffer.view(self.dtype).reshape(shape)

    def mapped(self) -> np.ndarray:
        """A read-only view of the file's own pages."""
        with self._open() as file:
            key = self.path, os.fstat(file.fileno()).st_ino, *self.identity
            if (pages := _MAPPINGS.get(key)) is None:
                pages = _MAPPINGS[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(pages, np.uint8, self.nbytes, self.start).view(self.dtype).reshape(self.shape)

    def _runs(
        self, rows: Span | None, columns: Span | None, spans: Sequence[Span]
    ) -> tuple[tuple[int, ...], list[int]]:
        """A window's shape, and where its equally long runs of bytes start: one for each matrix, or for each row."""
        *leading, height, width = (1, *self.shape)[-max(2, len(self.shape)) :]
        (top, bottom), (left, right) = rows or (0, height), columns or (0, width)
        matrices = np.arange(math.prod(leading)).reshape(leading)[tuple(slice(*span) for span in spans)]
        first_rows = matrices.reshape(-1, 1) * height + top
        if right - left < width:
            first_rows = first_rows + np.arange(bottom - top)
        starts = self.start + (first_rows.ravel() * width + left) * self.dtype.itemsize
        return (*matrices.shape, bottom - top, right - left)[-len(self.shape) :], starts.tolist()

    def _read_runs(self, starts: list[int], runs: np.ndarray) -> None:
        with self._open() as file:
            for start, run in zip(starts, runs, strict=True):
                file.seek(start)
                while len(run):  # One read returns at most 2 GiB.
                    if not (count := file.readinto(run.data)):
                        raise self.error("is cut short")
                    run = run[count:]

    @contextlib.contextmanager
    def _open(self) -> Iterator[io.FileIO]:
        try:
            with self.path.open("rb", buffering=0) as file:
                if _identity(os.fstat(file.fileno())) != self.identity:
                    raise self.error("cannot be read, since the file has changed after it was opened; load it again")
                yield file
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from error


class Shards(Mapping[str, Stored]):
    """The tensors of a safetensors checkpoint as they are stored, with no dialect applied, even if `load` refuses them.

    It maps each name to a description with the tensor's `dtype` and `shape`, whose `read()` gives a NumPy array.
    Packed FP4 is `uint8`. A shard is opened when one of its tensors is asked for.

    Args:
        path: A safetensors file, an index or a folder.

    Attributes:
        path: The index, or the only file.

    Example:
        ```python
        jaxq.save({"up.weight": jaxq.quantize(jnp.ones((16, 32)), "nvfp4")}, "packed")
        assert jaxq.Shards("packed")["up.weight_scale"].read().shape == (16, 2)
        ```
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = entry_point(resolve_source(path))
        self._headers: dict[str, dict[str, Stored]] = {}
        self._files = (
            read_index(self.path)
            if self.path.suffix == ".json"
            else dict.fromkeys(self._header(self.path.name), self.path.name)
        )

    def __getitem__(self, name: str) -> Stored:
        """Describes a stored tensor, without reading its values."""
        file = self.path.parent / self._files[name]
        if self._files[name] not in self._headers and not is_present(file):
            raise CheckpointError(f"{file} is missing, and {self.path.name} puts {name!r} in it")
        if (stored := self._header(self._files[name]).get(name)) is None:
            raise CheckpointError(f"{file} lacks {name!r}, which {self.path.name} puts in it")
        return stored

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def unlisted(self) -> dict[str, Stored]:
        """Finds the tensors that the index omits, in its shards and in the others of their numbered series."""
        folder, files = self.path.parent, set(self._files.values())
        if self.path.suffix == ".json":
            for pattern in {"*".join(map(glob.escape, series)) for series in map(series_of, files) if series}:
                files.update(each.relative_to(folder).as_posix() for each in folder.glob(pattern))
        found: dict[str, Stored] = {}
        for name, stored in (each for file in sorted(files) for each in self._header(file).items()):
            if name not in self._files and (other := found.setdefault(name, stored)).path != stored.path:
                raise stored.error(f"is in {other.path.name} too, and {self.path.name} does not say which counts")
        return found

    def _header(self, file: str) -> dict[str, Stored]:
        if file not in self._headers:
            self._headers[file] = _read_header(self.path.parent / file)
        return self._headers[file]


def _read_header(path: Path) -> dict[str, Stored]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            headers = {name: {"dtype": each.get_dtype(), "shape": each.get_shape()} for name, each in slices.items()}
            metadata = file.metadata() or {}
        status = path.stat()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is truncated, or is not a safetensors file ({error}){_first_cut(path)}"
        ) from error

    # The library has checked that the tensors follow each other without gaps, up to the file's end.
    layouts, end = {}, 0
    for name, header in headers.items():
        shape = list(header["shape"])
        if header["dtype"] not in _READ_AS or (header["dtype"] == "F4" and shape[-1] % 2):
            raise CheckpointError(f"{path}: {name!r} is {header['dtype']} {shape}, which jaxq cannot read")
        if header["dtype"] == "F4":  # Its header counts elements.
            shape[-1] //= 2
        dtype = _READ_AS[header["dtype"]]
        header["data_offsets"] = [end, end := end + math.prod(shape) * dtype.itemsize]
        layouts[name] = dtype, tuple(shape)
    return {
        name: Stored(
            name,
            path,
            header,
            *layouts[name],
            status.st_size - end + header["data_offsets"][0],
            _identity(status),
            metadata,
        )
        for name, header in headers.items()
    }


def _first_cut(path: Path) -> str:
    """The tensor in which a truncated file ends, which the library does not tell."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, _LARGEST_HEADER)))
        available = path.stat().st_size - 8 - length
        ends = ((entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__")
        return f"; it ends within {min(each for each in ends if each[0] > available)[1]!r}"
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return ""


@functools.cache
def _pool(process: int) -> concurrent.futures.Executor:
    """One for each process, since a fork leaves its threads behind."""
    return concurrent.futures.ThreadPoolExecutor(_THREADS, "jaxq-read")


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]
