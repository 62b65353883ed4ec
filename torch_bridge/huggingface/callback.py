"""Delayed scaling in transformers' `Trainer`."""

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from torch_bridge.nn.scaling import advance


class DelayedScalingCallback(TrainerCallback):
    """Calls `advance` after each update, before the `Trainer` evaluates or saves. Pass it in `callbacks`."""

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **objects: object
    ) -> None:
        model = objects["model"]
        assert isinstance(model, nn.Module)
        # Callbacks get the model without its `DistributedDataParallel`, which spans all ranks.
        advance(model, group=torch.distributed.group.WORLD if args.world_size > 1 else None)
