"""A folder holds one whole checkpoint, whatever interrupts a save or runs beside it."""

import concurrent.futures
import itertools
import os
import shutil
import sys
import threading
import time

import numpy as np
import pytest

import jaxq
from jaxq.checkpoint.conversion import LazyMapping
from jaxq.checkpoint.staging import is_occupied, staged
from tests.checkpoint.files import contents
from tests.support import run_ranks

NAMES = [f"t{number}" for number in range(12)]


def save(folder, version, count=2):
    tensors = {name: np.int32([version]) for name in NAMES[:count]}
    jaxq.save(tensors, folder, config={"version": version}, max_shard_bytes=1)


def version_in(folder):
    checkpoint = jaxq.load(folder)
    [version] = {checkpoint.config["version"], *(int(each[0]) for each in checkpoint.values())}
    return version


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def interrupted_saves(monkeypatch, folder, error, count):
    """Interrupts a save just before, and then just after, each rename in turn. Yields what a kill would have left."""
    for fatal in itertools.count():
        steps, killed = itertools.count(), folder.with_name(f"killed {fatal}")

        def step(fatal=fatal, steps=steps, killed=killed):
            if next(steps) == fatal:
                shutil.copytree(folder, killed)
                raise error

        def replace(source, target, step=step, replace=os.replace):
            step()
            replace(source, target)
            step()

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            try:
                return save(folder, 2, count)
            except error:
                pass
        yield killed


@pytest.mark.parametrize(("error", "old", "new"), [(KeyboardInterrupt, 2, 2), (OSError, 2, 1), (OSError, 1, 2)])
def test_an_interruption_at_every_step(error, old, new, tmp_path, monkeypatch):
    save(folder := tmp_path / "model", 1, old)
    save(tmp_path / "new", 2, new)
    before, after = contents(folder), contents(tmp_path / "new")
    outcomes = []
    for killed in interrupted_saves(monkeypatch, folder, error, new):
        outcomes.append([before, after].index(contents(folder)))
        save(folder, 1, old)
        assert all(data in [file.read_bytes() for file in killed.rglob(name)] for name, data in before.items())
        if any((killed / name).exists() for name in ("model.safetensors", "model.safetensors.index.json")):
            assert version_in(killed) == 1 + outcomes[-1]
        else:
            with pytest.raises(jaxq.CheckpointError, match="interrupted"):
                jaxq.load(killed)
        with pytest.raises(TypeError):  # Even a save that fails first repairs the folder.
            jaxq.save({"a": "no array"}, killed)
        assert contents(killed) == [before, after][outcomes[-1]]
    moves = new + 1 + len(before) + len(after)  # Naming the shards, the journal, and the commit.
    assert outcomes == [0] * (2 * moves - 1) + [1]


def test_an_interruption_of_the_undoing(tmp_path, monkeypatch):
    save(tmp_path, 1)
    before, steps, replace = contents(tmp_path), itertools.count(), os.replace

    def failing(source, target):
        if next(steps) in (9, 11):
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, 2)
    with pytest.raises(jaxq.CheckpointError, match="interrupted"):
        jaxq.load(tmp_path)
    with pytest.raises(TypeError):
        jaxq.save({"a": "no array"}, tmp_path)
    assert contents(tmp_path) == before


def test_what_is_put_there_after_a_kill_is_not_undone(tmp_path, monkeypatch):
    save(folder := tmp_path / "model", 1)
    save(tmp_path / "theirs", 33, 1)
    for killed in itertools.islice(interrupted_saves(monkeypatch, folder, OSError, 2), 18, 19):
        shutil.copytree(tmp_path / "theirs", killed, dirs_exist_ok=True)
        with pytest.raises(TypeError):
            jaxq.save({"a": "no array"}, killed)
    [aside] = killed.glob(".*")
    assert (version_in(killed), version_in(aside)) == (33, 1)


def test_a_save_that_runs_while_another_writes_leaves_it_alone(tmp_path):
    def tensor(name):
        save(tmp_path, 1)
        return np.int32([2])

    jaxq.save(LazyMapping(NAMES[:3], tensor), tmp_path, config={"version": 2}, max_shard_bytes=1)
    assert (version_in(tmp_path), len(contents(tmp_path))) == (2, 5)


def test_a_second_commit_waits_for_the_first(tmp_path, monkeypatch):
    replace, first, others = os.replace, threading.current_thread(), []
    with concurrent.futures.ThreadPoolExecutor() as pool:

        def pausing(source, target):
            replace(source, target)
            if threading.current_thread() is first and target.parent == tmp_path and not others:
                others.append(pool.submit(save, tmp_path, 2, 12))
                assert not concurrent.futures.wait(others, timeout=0.3).done

        monkeypatch.setattr(os, "replace", pausing)
        save(tmp_path, 1, 12)
        others[0].result()
    assert (version_in(tmp_path), len(contents(tmp_path))) == (2, 14)


@pytest.mark.parametrize("theirs", ["model/.saving-theirs", "model"])
def test_another_save_deletes_its_folder_just_as_this_one_locks_it(theirs, tmp_path, monkeypatch):
    (theirs := tmp_path / theirs).mkdir(parents=True)
    mkdir = os.mkdir

    def overtaken(path, *args):
        try:
            mkdir(path, *args)
        finally:
            if os.fspath(path) == os.fspath(theirs):
                monkeypatch.setattr(os, "mkdir", mkdir)
                theirs.rmdir()

    monkeypatch.setattr(os, "mkdir", overtaken)
    save(folder := tmp_path / "model", 1)
    assert os.mkdir is mkdir
    assert (version_in(folder), list(folder.glob(".*"))) == (1, [])


def test_a_folder_that_vanishes_while_it_is_looked_at_is_not_occupied(tmp_path, monkeypatch):
    (folder := tmp_path / "model").mkdir()
    listdir = os.listdir

    def overtaken(path):
        folder.rmdir()
        return listdir(path)

    monkeypatch.setattr(os, "listdir", overtaken)
    assert not is_occupied(folder)


def test_a_save_outlives_a_failed_first_save_that_it_waited_for(tmp_path, monkeypatch):
    folder, is_waiting, has_failed = tmp_path / "model", threading.Event(), threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        others = []

        def waiting(seconds):
            is_waiting.set()
            has_failed.wait(10)

        def refuse():
            others.append(pool.submit(save, folder, 2))
            assert is_waiting.wait(10)
            raise KeyboardInterrupt

        monkeypatch.setattr(time, "sleep", waiting)
        with pytest.raises(KeyboardInterrupt), staged(folder, refuse):
            pass
        assert not folder.exists()
        has_failed.set()
        others[0].result()
    assert version_in(folder) == 2


def test_a_load_that_overlaps_a_commit_gives_no_mixture(tmp_path, monkeypatch):
    save(tmp_path, 1)
    unlisted = jaxq.Shards.unlisted

    def overtaken(shards):
        monkeypatch.setattr(jaxq.Shards, "unlisted", unlisted)
        save(tmp_path, 2)
        return unlisted(shards)

    monkeypatch.setattr(jaxq.Shards, "unlisted", overtaken)
    with pytest.raises(jaxq.CheckpointError, match="load it again"):
        jaxq.load(tmp_path)


def test_a_folder_in_a_files_place_is_not_deleted(tmp_path):
    (tmp_path / "config.json").mkdir()
    (tmp_path / "config.json" / "mine").write_text("kept")
    before = contents(tmp_path)
    with pytest.raises(jaxq.CheckpointError, match="is a folder"):
        save(tmp_path, 1)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_two_processes_save_to_one_folder(tmp_path):
    run_ranks(__name__, tmp_path)
    assert (version_in(tmp_path) % 150, len(contents(tmp_path))) == (149, 14)


def main(rank, folder):
    for version in range(150):
        save(folder, 150 * int(rank) + version, 12)
        try:
            version_in(folder)  # It fails on a mixture.
        except jaxq.CheckpointError:  # The other is committing.
            continue


if __name__ == "__main__":
    main(*sys.argv[1:])
