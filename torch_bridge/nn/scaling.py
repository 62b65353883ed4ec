"""Ends a step of delayed scaling, on every rank alike."""

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from torch_bridge.nn import fsdp
from torch_bridge.nn.training import TrainingLinear, advanced

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def advance(model: nn.Module, *, group: "ProcessGroup | None" = None) -> None:
    """Ends a step of delayed scaling. Call it after each update of the weights. With other recipes it does nothing.

    Args:
        model: From `train_model`. For a `DistributedDataParallel` or a model under `fully_shard`, call it on every
            rank: it first shares their amaxes, in one all-reduce for each axis of the mesh.
        group: Shares the amaxes between these ranks instead.

    Example:
        ```python
        model = torch_bridge.train_model(torch.nn.Sequential(torch.nn.Linear(32, 16)), "fp8_delayed")
        model(torch.randn(8, 32)).sum().backward()
        torch_bridge.advance(model)  # After `optimizer.step()`.
        ```
    """
    layers = [each for each in model.modules() if isinstance(each, TrainingLinear) and each.scaling is not None]
    if not layers:
        return
    fsdp.reshard(model)
    replicas = [each.process_group for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel)]
    states = collections.defaultdict(list)
    for layer in layers:
        groups = layer.weight.device_mesh.get_all_groups() if fsdp.is_sharded(layer.weight) else replicas[:1]
        assert layer.scaling is not None
        states[tuple(groups) if group is None else (group,)].append(layer.scaling)
    for sharers, own in states.items():
        if sharers:
            _share(own, sharers)
        for state in own:
            state.copy_(advanced(state))


def _share(states: Sequence[Tensor], groups: Sequence["ProcessGroup"]) -> None:
    amaxes = torch.cat([state.flatten() for state in states])  # As bits, which are in the order of their values.
    for group in groups:
        torch.distributed.all_reduce(amaxes, torch.distributed.ReduceOp.MAX, group)
    for state, shared in zip(states, amaxes.split([each.numel() for each in states]), strict=True):
        state.copy_(shared.view_as(state))
