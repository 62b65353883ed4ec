"""Replaces the checkpoint in a folder, so that no failure or other writer loses it or leaves a mixture that loads.

A save writes into a workspace inside the folder, which it keeps locked while it lives. To commit, it locks the folder,
notes its moves in a journal, and renames. Whoever finds a journal, after an error or a kill, undoes what it lists.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import filelock

from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.location import (
    INDEX,
    JOURNAL,
    MODELOPT_CONFIG,
    REPLACED_PREFIX,
    SAVING_PREFIX,
    SINGLE,
    Json,
    json_text,
    read_json,
    series_of,
)

_ENTRY_POINTS = (INDEX, SINGLE)
_LOCK = ".saving.lock"
_NEW, _OLD = "new", "old"
# What locking raises if another writer deletes the lock's folder: after mkdir, or between mkdir's try and its check.
_VANISHED = (FileNotFoundError, FileExistsError)
_LOCK_RETRIES = 100  # Bounded, because a folder that can never be made raises the same.


@contextlib.contextmanager
def staged(folder: Path, prepare: Callable[[], Collection[str]] = tuple) -> Iterator[Path]:
    """An empty folder, whose files move into `folder` if all goes well. Files other than the old checkpoint's stay.

    Args:
        folder: Resolved.
        prepare: Called at the start and again before the commit, while no other writer can change the folder. It
            raises to refuse, and returns further files to remove.
    """
    if folder.is_file() or folder.suffix == ".safetensors":
        raise ValueError(f"{folder} names a file, but a checkpoint is a folder, which also holds its config")
    with contextlib.ExitStack() as stack:
        if not folder.exists():
            stack.callback(_remove_if_empty, folder)
        with _locked(folder):
            _tidy(folder)
            prepare()
            workspace = Path(tempfile.mkdtemp(prefix=SAVING_PREFIX, dir=folder))
            stack.callback(_discard, workspace)
            stack.enter_context(filelock.FileLock(workspace / _LOCK))
        (workspace / _NEW).mkdir()
        yield workspace / _NEW
        new = _synced_files(workspace / _NEW)
        with _locked(folder):
            _tidy(folder)
            _commit(workspace, new, prepare())


def is_occupied(folder: Path) -> bool:
    """Whether a folder has files of its own, or will once an unfinished save is undone."""
    try:
        listed = set(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return False
    workspaces = {name for name in listed if name.startswith(SAVING_PREFIX)}
    names = listed - workspaces - {_LOCK}
    for workspace in (folder / name for name in workspaces):
        with contextlib.suppress(CheckpointError, FileNotFoundError):  # It has no journal, or its save has ended since.
            if not _is_finished(workspace, moves := read_json(workspace / JOURNAL)) and _is_untouched(folder, moves):
                names = names - {Path(name).parts[0] for name in moves[_NEW]} | set(moves[_OLD])
    return bool(names)


def holds_weights(folder: Path) -> bool:
    return any(file.suffix == ".safetensors" or file.name.startswith("pytorch_model") for file in folder.iterdir())


def is_weights(name: str) -> bool:
    """Whether a save replaces the file of this name, whatever it writes."""
    return name in _ENTRY_POINTS or (name.startswith("model-") and series_of(name) is not None)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _acquired(filelock.FileLock(folder / _LOCK)):
        try:
            yield
        finally:
            # While it is held, so that whoever waits starts again with a new file. On Windows the library deletes it.
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()


def _acquired(lock: filelock.BaseFileLock) -> filelock.AcquireReturnProxy:
    """Taking a lock makes its folder, which any other writer's first save deletes again if it fails."""
    for _ in range(_LOCK_RETRIES):
        with contextlib.suppress(*_VANISHED):
            return lock.acquire()
    return lock.acquire()


def _tidy(folder: Path) -> None:
    """Undoes and deletes the work of saves that were killed."""
    for workspace in folder.glob(f"{SAVING_PREFIX}*/"):
        # A live one holds its lock, and deletes itself at any moment. Another user's is not ours to delete.
        with contextlib.suppress(filelock.Timeout, PermissionError, *_VANISHED):
            with filelock.FileLock(workspace / _LOCK, timeout=0):
                _settle(workspace)
            _discard(workspace)


def _synced_files(stage: Path) -> list[str]:
    """With the entry point last."""
    files = [file for file in stage.rglob("*") if file.is_file()]
    for file in files:
        _sync(file)
    return sorted((file.relative_to(stage).as_posix() for file in files), key=lambda name: name in _ENTRY_POINTS)


def _commit(workspace: Path, new: list[str], stale: Collection[str]) -> None:
    folder = workspace.parent
    # The old entry point leaves first and the new one comes last, so in between nothing loads.
    replaced = (*_ENTRY_POINTS, MODELOPT_CONFIG, *filter(is_weights, os.listdir(folder)), *new, *stale)
    old = [name for name in dict.fromkeys(replaced) if os.path.lexists(folder / name)]
    for path in (folder / name for name in old):
        if path.is_dir() and not path.is_symlink():
            raise CheckpointError(f"{path} is a folder, and the checkpoint needs its name for a file; move it away")
    draft = workspace / f"{JOURNAL}.draft"
    moves = {_OLD: _fingerprints(folder, old), _NEW: _fingerprints(workspace / _NEW, new)}
    draft.write_text(json_text(moves), encoding="utf-8")
    _sync(draft)
    try:
        os.replace(draft, workspace / JOURNAL)
        for name in old:
            _move(name, folder, workspace / _OLD)
        for name in new:
            _move(name, workspace / _NEW, folder)
    finally:
        _settle(workspace, is_own=True)
    for aside in folder.glob(f"{REPLACED_PREFIX}*/"):
        shutil.rmtree(aside, ignore_errors=True)


def _settle(workspace: Path, *, is_own: bool = False) -> None:
    """Undoes a commit unless it finished. It goes by where the files are, so it can be interrupted and run again."""
    if not (workspace / JOURNAL).exists():
        return
    folder, moves = workspace.parent, read_json(workspace / JOURNAL)
    if not _is_finished(workspace, moves):
        if is_own or _is_untouched(folder, moves):
            _undo(workspace, moves)
        elif (workspace / _OLD).exists():  # Someone has since put files there by other means, so keep both.
            (workspace / _OLD).rename(folder / workspace.name.replace(SAVING_PREFIX, REPLACED_PREFIX))
    for name in (*moves[_OLD], *moves[_NEW]):
        for parent in Path(name).parents[:-1]:
            _remove_if_empty(folder / parent)
    (workspace / JOURNAL).unlink()


def _undo(workspace: Path, moves: Json) -> None:
    folder = workspace.parent
    for name, fingerprint in _fingerprints(folder, moves[_NEW]).items():
        is_old = fingerprint == moves[_OLD].get(name) and not os.path.lexists(workspace / _OLD / name)
        if not is_old and not (workspace / _NEW / name).exists():
            _move(name, folder, workspace / _NEW)
    for name in reversed(moves[_OLD]):
        if os.path.lexists(workspace / _OLD / name):
            _move(name, workspace / _OLD, folder)


def _is_finished(workspace: Path, moves: Json) -> bool:
    return not (workspace / _NEW / next(reversed(moves[_NEW]))).exists()


def _is_untouched(folder: Path, moves: Json) -> bool:
    """Whether each of the journal's names holds its old file, its new one, or none."""
    found = _fingerprints(folder, [*_ENTRY_POINTS, *moves[_OLD], *moves[_NEW]])
    return all(each in (moves[_OLD].get(name), moves[_NEW].get(name)) for name, each in found.items())


def _fingerprints(folder: Path, names: Iterable[str]) -> dict[str, list[int]]:
    """Of the files that are there. A rename does not change one."""
    statuses = {name: (folder / name).lstat() for name in names if os.path.lexists(folder / name)}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in statuses.items()}


def _discard(workspace: Path) -> None:
    if not (workspace / JOURNAL).exists():  # Else it may hold the only copy of an old file.
        shutil.rmtree(workspace, ignore_errors=True)


def _move(name: str, source: Path, target: Path) -> None:
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    os.replace(source / name, target / name)


def _sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
