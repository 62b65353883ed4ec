"""Replaces the checkpoint in a folder, so that no failure loses the old one or leaves a mixture that loads."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxq.checkpoint.location import INDEX, MODELOPT_CONFIG, REPLACED_PREFIX, SHARD, SINGLE

_ENTRY_POINTS = (INDEX, SINGLE)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files move into `folder` if all goes well. Files other than the old checkpoint's stay."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as stage:
            yield Path(stage)
            _commit(Path(stage), folder)
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def _commit(stage: Path, folder: Path) -> None:
    new = sorted((file.name for file in stage.iterdir()), key=lambda name: name in _ENTRY_POINTS)
    for name in new:
        with (stage / name).open("r+b") as file:
            os.fsync(file.fileno())
    old = [name for name in (*_ENTRY_POINTS, MODELOPT_CONFIG) if os.path.lexists(folder / name)]
    old += [
        file.name for file in folder.iterdir() if file.name not in old and (file.name in new or _is_shard(file.name))
    ]
    aside = Path(tempfile.mkdtemp(prefix=REPLACED_PREFIX, dir=folder))
    # The old entry point leaves first and the new one comes last, so in between nothing loads.
    moves = [(folder / name, aside / name) for name in old] + [(stage / name, folder / name) for name in new]
    done = 0
    try:
        for source, target in moves:
            os.replace(source, target)
            done += 1
    except BaseException:
        for source, target in reversed(moves[:done]):
            os.replace(target, source)
        aside.rmdir()
        raise
    shutil.rmtree(aside)


def _is_shard(name: str) -> bool:
    return name.startswith("model-") and SHARD.fullmatch(name) is not None
