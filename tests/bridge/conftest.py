import pytest
import torch

from torch_bridge.runtime import executable, plans
from torch_bridge.runtime.transfer import as_bytes


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _no_warm_up_outlasts_its_test(monkeypatch):
    monkeypatch.setattr(plans, "has_warmed_up", False)


@pytest.fixture
def nan_as_padding(monkeypatch):
    """A CPU pads with zeros, which would hide a row that is not real. On a GPU anything may lie there."""

    def padded(t, size):
        return torch.constant_pad_nd(as_bytes(t), (0, (size - t.numel()) * t.itemsize), 0xFF)

    monkeypatch.setattr(executable, "_padded", padded)
