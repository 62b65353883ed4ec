"""Keeps a write away from the files that it reads."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.location import REPLACED_PREFIX, SAVING_PREFIX


def refuse_overlap(sources: Iterable[Path], folder: Path, names: Iterable[str]) -> None:
    """Raises if replacing these names in a resolved folder could change a source file, or a link that leads to one."""
    touched = {folder, *((folder / name).parent for name in names)}
    touched = {each for each in touched if each.is_dir()}
    for source in sources:
        for holder in _holders(source):
            is_leftover = any(
                each.name.startswith((SAVING_PREFIX, REPLACED_PREFIX)) and each.parent == folder
                for each in (holder, *holder.parents)
            )
            # By identity, which sees through bind mounts and file systems that ignore case.
            if is_leftover or (holder.is_dir() and any(map(holder.samefile, touched))):
                raise CheckpointError(
                    f"{folder} holds the source, {source}, which converting would destroy; choose another folder"
                )


def _holders(file: Path) -> Iterator[Path]:
    """The real folder of a file's name, and of each name that its links lead to."""
    seen = set()
    while (file := Path(os.path.realpath(file.parent)) / file.name) not in seen:
        seen.add(file)
        yield file.parent
        if file.is_symlink():
            file = file.parent / file.readlink()
