"""`x.T @ x` for the rows that each of a layer's matrices is given."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from torch_bridge.calibration.lockstep import Arguments
from torch_bridge.nn import stacks


def of_linear(calls: Sequence[Arguments], like: Tensor) -> Tensor:
    """`like` is the matrix, [out, in]."""
    if shapes := [tuple(x.shape) for x, *_ in calls if x.shape[-1:] != like.shape[1:]]:
        raise RuntimeError(f"it takes rows of {like.shape[1]}, but a batch gives it {shapes[0]}")
    return _summed((x.reshape(-1, x.shape[-1]) for x, *_ in calls), like)


def of_expert(experts: nn.Module, calls: Sequence[Arguments], stack: str, expert: int, like: Tensor) -> Tensor:
    """A token counts by its routing weight, as its error will."""

    def rows(x: Tensor, ids: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        x = x.reshape(-1, x.shape[-1]).to(like.device)
        if ids is None or weights is None:  # Each expert has every token, already weighted.
            return inputs(x.chunk(len(experts.get_parameter(stack)))[expert])
        tokens, slots = torch.where(ids.reshape(len(x), -1).to(x.device) == expert)
        return inputs(x[tokens]) * weights.reshape(len(x), -1).to(x.device)[tokens, slots, None]

    def inputs(x: Tensor) -> Tensor:
        if stack == stacks.GATE_UP:
            return x
        members = torch.einsum("tk,mnk->tmn", x, members_of(stacks.GATE_UP).to(x.dtype))
        has_bias = getattr(experts, f"{stacks.GATE_UP}_bias", None) is not None
        return stacks.gated(experts, members + members_of(f"{stacks.GATE_UP}_bias") if has_bias else members)

    def members_of(name: str) -> Tensor:
        stacking = stacks.stacking_of(experts)
        assert stacking
        return stacks.members_of(experts.get_parameter(name), name, stacking)[expert]

    return _summed((rows(*arguments) for arguments in calls), like)


def _summed(batches: Iterator[Tensor], like: Tensor) -> Tensor:
    total = like.new_zeros((like.shape[1],) * 2, dtype=torch.float32)
    for rows in batches:
        wide = rows.to(total)
        total.addmm_(wide.T, wide)
    return total
