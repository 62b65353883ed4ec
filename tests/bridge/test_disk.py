"""Compiled programs are kept between processes."""

import os

import jax
import jax.numpy as jnp
import pytest
import torch

import torch_bridge
from tests import oracle
from tests.bridge.support import assert_same, randn, to_numpy
from tests.support import run_python
from torch_bridge.runtime import disk, plans

pytestmark = pytest.mark.unoptimized


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.delenv("JAXQ_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "jaxq"


def quantize_anew(device):
    plans.executables.clear()
    x = randn(4, 64, device=device)
    assert_same(torch_bridge.quantize(x, "nvfp4").codes, oracle.quantize(to_numpy(x), "nvfp4").codes)


@pytest.mark.slow
def test_a_second_process_traces_and_compiles_nothing(folder, device):
    program = f"""
import jax, torch, torch_bridge
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(256, 128)).to("{device}", torch.bfloat16)
x = torch.randn(3, 256).to("{device}", torch.bfloat16).requires_grad_()
y = torch_bridge.quantize_model(model, "nvfp4", act_format="fp8_row")(x)
y.sum().backward()
print(sum("/compile/" in event for event in events) > 0, y.tolist(), x.grad.tolist())
"""
    first, second = (run_python(program, PYTHONWARNINGS="error::UserWarning").split(" ", 1) for _ in range(2))
    assert (first[0], second[0]) == ("True", "False")
    assert first[1] == second[1]


def test_a_damaged_entry_is_replaced(folder, device):
    quantize_anew(device)
    [path] = folder.iterdir()
    whole, entry = path.read_bytes(), disk.read(path)
    middle = len(whole) // 2
    for damaged in (b"", whole[:middle], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]):
        path.write_bytes(damaged)
        quantize_anew(device)
        assert disk.read(path).outputs == entry.outputs


def test_an_entry_that_xla_refuses_is_compiled_again(folder, device, monkeypatch):
    quantize_anew(device)
    entry = disk.read(*folder.iterdir())
    monkeypatch.setattr(disk, "read", lambda _: entry._replace(serialized=(b"other", *entry.serialized[1:])))
    quantize_anew(device)


def test_other_settings_or_sources_have_their_own_entries(folder, monkeypatch):
    quantize_anew("cpu")
    with jax.default_matmul_precision("highest"):
        quantize_anew("cpu")
    monkeypatch.setattr(disk, "_installation", lambda _: "another release")
    quantize_anew("cpu")
    assert len(list(folder.iterdir())) == 3


def test_only_our_own_unused_entries_are_deleted(folder):
    folder.mkdir()
    for name in ("old.jaxq-program", "notes.txt"):
        (folder / name).touch()
        os.utime(folder / name, (0, 0))
    quantize_anew("cpu")
    assert [(folder / name).exists() for name in ("old.jaxq-program", "notes.txt")] == [False, True]


def test_what_is_not_kept(folder, monkeypatch):
    assert torch_bridge.wrap(jnp.negative)(torch.ones(())) == -1
    with monkeypatch.context() as upgraded:
        upgraded.setattr(disk, "_sources", lambda: "changed since the import")
        quantize_anew("cpu")
    for setting in ("off", os.devnull):
        monkeypatch.setenv("JAXQ_CACHE", setting)
        quantize_anew("cpu")
    assert not folder.exists()
