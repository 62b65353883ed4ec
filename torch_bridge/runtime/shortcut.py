"""Repeats a layer's op on its buffers as they are stored, with no views, pytrees or checks on the way.

Each layer of each token pays for every step here, so one call of torch's own guards stands for all the checks.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from torch_bridge.runtime import library, plans, private
from torch_bridge.runtime.transfer import are_aligned, plain


def call(
    forward: Callable[..., Tensor], options: Hashable, inputs: Sequence[Tensor], stored: Sequence[Tensor | None]
) -> Tensor:
    """`forward(*inputs)`, which must return the result of one op, and depend on nothing but these arguments.

    If that op is seen to take the very bytes of the inputs and of `stored`, in that order, later calls go straight to
    its plan. Layers with the same options and shapes share that.
    """
    if type(x := inputs[0]) is not Tensor or private.is_forward_mode():
        return forward(*inputs)
    tensors = [*inputs, *[t for t in stored if t is not None]]
    gaps, weight = [t is None for t in stored], tensors[len(inputs)]
    key = options, x.shape, x.dtype, x.device, weight.shape, torch.is_grad_enabled(), *gaps
    if (found := plans.find(key)) and found[0].are_alike(*tensors) and are_aligned(tensors):
        return found[1](tensors, found[0].output_shapes)[0]
    if library.is_watched(tensors) or private.is_any_autocast_enabled():
        return forward(*inputs)

    def remember(plan: plans.Plan, operands: Sequence[Tensor]) -> None:
        if _places(operands) == _places(tensors) and all(plain(t) is t for t in tensors):
            plans.plans.put(key, dataclasses.replace(plan, are_alike=private.guards_of(tensors)))

    token = plans.observer.set(remember)
    try:
        return forward(*inputs)
    finally:
        plans.observer.reset(token)


def _places(tensors: Sequence[Tensor]) -> list[Hashable]:
    return [(t.device, t.data_ptr(), t.shape, t.stride(), t.itemsize) for t in tensors]
