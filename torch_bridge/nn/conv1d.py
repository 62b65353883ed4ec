"""GPT-2's linear layer, in training. It needs transformers."""

from transformers.pytorch_utils import Conv1D

from torch_bridge.nn.training import Training, TrainingLinear


@TrainingLinear.register
class TrainingConv1D(Training, Conv1D):
    """A `TrainingLinear` that is no `nn.Linear`, so that peft knows which way round its weight is."""

    @property
    def nf(self) -> int:
        return self.out_features

    @property
    def nx(self) -> int:
        return self.in_features

    def __repr__(self) -> str:
        return f"TrainingConv1D({self.extra_repr()})"
