"""The official shards, as they are stored."""

import dataclasses
import hashlib
import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

import jaxq
from torch_bridge.runtime.typing import PyTree

_DTYPES = {
    "I8": torch.uint8,
    "F8_E4M3": torch.uint8,
    "F8_E8M0": torch.uint8,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
}


@dataclasses.dataclass
class LoadStats:
    """What the loaders have done so far.

    Attributes:
        seconds: The time that they took.
        bytes_read: From the shards.
        tensors: How many they read.
        verified_full: How many shares of packed experts they read back from a device.
        verified_sample: The same for expanded experts, of which they check a sample.
        peak_alloc: The most memory that torch has allocated, by CUDA device.
        peak_reserved: The most that it has reserved.
    """

    seconds: float = 0.0
    bytes_read: int = 0
    tensors: int = 0
    verified_full: int = 0
    verified_sample: int = 0
    peak_alloc: dict[torch.device | str, int] = dataclasses.field(default_factory=dict)
    peak_reserved: dict[torch.device | str, int] = dataclasses.field(default_factory=dict)

    def finish(self, start: float, devices: Iterable[torch.device | str]) -> None:
        """Counts a load that began at this `time.perf_counter()`."""
        self.seconds += time.perf_counter() - start
        for device in (each for each in map(torch.device, devices) if each.type == "cuda"):
            self.peak_alloc[str(device)] = torch.cuda.max_memory_allocated(device)
            self.peak_reserved[str(device)] = torch.cuda.max_memory_reserved(device)


def refuse_extreme_scales(name: str, scales: torch.Tensor) -> None:
    if ((scales == 0) | (scales == 255)).any():
        raise RuntimeError(f"{name}.scale holds a byte of 0 or 255, which the official files never do")


class OfficialShards:
    """Reads the official checkpoint's tensors as they are stored.

    Args:
        root: A folder with an index. Only the shards of the tensors that are asked for need be there.
        manifest: For `verify`: `{"tensors": [{"name": ..., "sha256": ...}, ...]}`, or a JSON file of that.
    """

    def __init__(
        self, root: str | os.PathLike[str], manifest: Mapping[str, PyTree] | str | os.PathLike[str] | None = None
    ) -> None:
        self.root = root
        self._shards = jaxq.Shards(Path(root) / "model.safetensors.index.json")
        listing = (
            manifest if manifest is None or isinstance(manifest, Mapping) else json.loads(Path(manifest).read_bytes())
        )
        self._checksums = (
            None if listing is None else {each["name"]: each["sha256"].lower() for each in listing["tensors"]}
        )

    def info(self, name: str) -> dict[str, PyTree]:
        """Returns a tensor's entry in its shard's header."""
        return dict(self._shards[name].header)

    def raw(self, name: str) -> bytes:
        """Returns a tensor's bytes."""
        return self._shards[name].read().tobytes()

    def get(self, name: str, rows: tuple[int, int] | None = None, cols: tuple[int, int] | None = None) -> torch.Tensor:
        """Copies a tensor, or a window of it, to the CPU, with one-byte types as `uint8`."""
        stored = self._shards[name]
        if stored.header["dtype"] not in _DTYPES:
            raise stored.error(f"is {stored.header['dtype']}, but must be one of: {', '.join(_DTYPES)}")
        return torch.from_numpy(stored.read(rows, cols).view(f"u{stored.dtype.itemsize}")).view(
            _DTYPES[stored.header["dtype"]]
        )

    def verify(self, name: str) -> None:
        """Checks a tensor's SHA-256 against the manifest, if there is one."""
        stored = self._shards[name]
        if self._checksums is not None and (
            digest := hashlib.sha256(self.raw(name)).hexdigest()
        ) != self._checksums.get(name):
            raise RuntimeError(
                f"{stored.path}: {name!r} has the SHA-256 {digest}, but the manifest has {self._checksums.get(name)}"
            )
