"""Writes safetensors shards, a tensor at a time.

The safetensors library needs a whole shard in memory, and leaves tensors where JAX cannot map them. It still checks
each file, when `save` opens the result.
"""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from jaxq.checkpoint.location import INDEX, SINGLE, Json, json_text
from jaxq.checkpoint.shards import ALIGNMENT, DTYPES

METADATA = {"format": "pt"}

_CODES = {dtype.name: code for code, dtype in DTYPES.items()}
_CHUNK = 2**22


class _Spooled(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int
    nbytes: int


def write_shards(groups: Iterable[Mapping[str, np.ndarray]], folder: Path, max_bytes: float) -> None:
    """Writes the one file, or shards and their index. The tensors of a group stay together."""
    shards: list[dict[str, _Spooled]] = [{}]
    seen: set[str] = set()
    # A header comes first and is known last, so the bytes wait in a file without a name.
    with tempfile.TemporaryFile(dir=folder) as spool:
        for group in groups:
            if repeated := seen.intersection(group):
                raise ValueError(f"two tensors would be stored as {repeated.pop()}; leave a QArray's own parts out")
            seen.update(group)
            if shards[-1] and spool.tell() + sum(value.nbytes for value in group.values()) > max_bytes:
                _drain(spool, shards[-1], folder / f".{len(shards)}")
                shards.append({})
            shards[-1] |= {name: _append(spool, name, value) for name, value in group.items()}
        _drain(spool, shards[-1], folder / f".{len(shards)}")

    count = len(shards)
    files = [SINGLE] if count == 1 else [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    for number, file in enumerate(files, 1):
        os.replace(folder / f".{number}", folder / file)
    if count > 1:
        weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        total = sum(each.nbytes for shard in shards for each in shard.values())
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json_text(index), encoding="utf-8")


def _append(spool: IO[bytes], name: str, value: np.ndarray) -> _Spooled:
    if name == "__metadata__":
        raise ValueError(f"a tensor cannot be called {name}, which safetensors keeps for itself; rename it")
    if value.dtype.name not in _CODES:
        raise TypeError(f"{name} is {value.dtype}, which jaxq could not load again; use one of: {', '.join(_CODES)}")
    start, value = spool.tell(), np.asarray(value, DTYPES[_CODES[value.dtype.name]], order="C")
    spool.write(value.reshape(-1).view(np.uint8).data)
    return _Spooled(value.dtype, value.shape, start, value.nbytes)


def _drain(spool: IO[bytes], tensors: Mapping[str, _Spooled], path: Path) -> None:
    """Tensors that would put the next off the alignment go last, and among those the widest types first."""
    order = sorted(
        tensors, key=lambda name: (tensors[name].nbytes % ALIGNMENT > 0, -tensors[name].dtype.itemsize, name)
    )
    header: Json = {"__metadata__": METADATA}
    end = 0
    for name in order:
        dtype, shape, _, nbytes = tensors[name]
        header[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": [end, end := end + nbytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, _, start, nbytes in map(tensors.__getitem__, order):
            spool.seek(start)
            for done in range(0, nbytes, _CHUNK):
                file.write(spool.read(min(_CHUNK, nbytes - done)))
    spool.seek(0)
