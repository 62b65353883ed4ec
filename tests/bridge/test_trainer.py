"""Delayed scaling in transformers' Trainer."""

import pytest
import torch
import transformers
from torch import nn

import torch_bridge
from tests.bridge.support import assert_same

pytestmark = pytest.mark.unoptimized


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}


def trained(folder, amaxes, resume_from=None, **options):
    """A micro-batch for each amax, in order."""
    model = torch_bridge.train_model(Regression(), "fp8_delayed")
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        disable_tqdm=True,
        **options,
    )
    data = [{"x": amax * torch.linspace(-0.7, 1, 128).view(4, 32)} for amax in amaxes]
    callbacks = [torch_bridge.DelayedScalingCallback()]
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks).train(resume_from)
    return model


def history_of_x(model):
    return model.layer.scaling.view(torch.float32)[0, :5].tolist()


@pytest.mark.slow
def test_each_update_advances_once_and_a_run_resumes(tmp_path):
    amaxes, options = (1, 2, 8, 3, 4, 5), {"gradient_accumulation_steps": 2, "save_steps": 2}
    model = trained(tmp_path, amaxes, **options)
    assert history_of_x(model) == [0, 5, 8, 2, 0]
    resumed = trained(tmp_path, amaxes, str(tmp_path / "checkpoint-2"), **options)
    for name, value in model.state_dict().items():
        assert_same(resumed.state_dict()[name], value)
