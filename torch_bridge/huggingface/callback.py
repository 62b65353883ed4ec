"""Delayed scaling in transformers' `Trainer`."""

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from torch_bridge.nn.scaling import advance


class DelayedScalingCallback(TrainerCallback):
    """Has transformers' `Trainer` call `advance` after each update, before it evaluates or saves.

    Example:
        ```py
        model = torch_bridge.train_model(model, "fp8_delayed")
        trainer = transformers.Trainer(model, args, callbacks=[torch_bridge.DelayedScalingCallback()])
        ```
    """

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **objects: object
    ) -> None:
        """Ends the step, and shares its amaxes between the `Trainer`'s ranks."""
        model = objects["model"]
        assert isinstance(model, nn.Module)
        # Callbacks get the model without its `DistributedDataParallel`, which spans all ranks.
        advance(model, group=torch.distributed.group.WORLD if args.world_size > 1 else None)
