"""Training under DistributedDataParallel. Each of two processes runs this file."""

import gc
import os
import sys

import torch
from torch import nn

import torch_bridge
from tests.support import run_ranks


def test_ranks_share_gradients_and_amaxes(tmp_path):
    run_ranks(__name__, tmp_path / "store")


def step(model, amaxes):
    """The gradient, accumulated over a micro-batch for each amax."""
    model.zero_grad()
    for amax in amaxes:
        model(amax * torch.linspace(-0.7, 1, 128).view(4, 32)).square().mean().backward()
    torch_bridge.advance(model)
    return next(model.parameters()).grad


def main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    torch.manual_seed(0)
    alone, inner = (torch_bridge.train_model(nn.Sequential(nn.Linear(32, 16)), "fp8_delayed") for _ in range(2))
    inner.load_state_dict(alone.state_dict())
    parallel = nn.parallel.DistributedDataParallel(inner)
    for amaxes in ((1, 2, 8, 3), (4, 1, 2, 5)):  # The 8 is the second rank's, in its first micro-batch.
        got = step(parallel, amaxes[2:] if int(rank) else amaxes[:2])
        torch.testing.assert_close(got, step(alone, amaxes) / 2)
        assert torch.equal(inner[0].scaling, alone[0].scaling)
    assert inner[0].scaling.view(torch.float32)[0, :3].tolist() == [0, 5, 8]
    inner[0].scaling[1, 9] = int(rank)  # As if one rank alone had resumed.
    torch_bridge.advance(parallel)
    assert inner[0].scaling[1, 9] == 1
    # A wrapper that outlives the group joins gloo's threads while it holds the GIL, which one may be waiting for.
    del parallel
    gc.collect()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
