"""Repeats a layer's op on its buffers as they are stored, with no views, pytrees or checks on the way.

Each layer of each token pays for every step here, so one call of torch's own guards stands for all the checks.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_bridge.runtime import library, plans, private
from torch_bridge.runtime.cache import Cache
from torch_bridge.runtime.devices import refuse_forked_process
from torch_bridge.runtime.executable import DirectCall, Executable
from torch_bridge.runtime.transfer import alignment_for, plain


class Shortcut(NamedTuple):
    are_alike: Callable[..., bool]  # Whether tensors, and torch's modes, are as they were when it was made.
    alignment: int
    direct_call: DirectCall | None
    executable: Executable
    plan: plans.Plan


shortcuts: Cache[Shortcut] = Cache(1024)


def call(
    forward: Callable[..., Tensor], options: Hashable, inputs: Sequence[Tensor], stored: Sequence[Tensor | None]
) -> Tensor:
    """`forward(*inputs)`, which must return the result of one op, and depend on nothing but these arguments.

    If that op is seen to take the very bytes of the inputs and of `stored`, in that order, later calls go straight to
    its executable. Layers with the same options and shapes share that.
    """
    if type(x := inputs[0]) is not Tensor or private.is_forward_mode():
        return forward(*inputs)
    tensors = [*inputs, *[t for t in stored if t is not None]]
    gaps, weight = [t is None for t in stored], tensors[len(inputs)]
    key = options, x.shape, x.dtype, x.device, weight.shape, torch.is_grad_enabled(), *gaps
    if (found := shortcuts.get(key)) and found.are_alike(*tensors):
        refuse_forked_process()
        addresses = [t.data_ptr() for t in tensors]
        if not math.gcd(*addresses) % found.alignment:
            if found.direct_call and (output := found.direct_call(addresses)) is not None:
                return output
            return found.executable([*tensors, *found.plan.extents], found.plan.output_shapes)[0]
    if library.is_watched(tensors) or private.is_any_autocast_enabled():
        return forward(*inputs)

    def remember(plan: plans.Plan, executable: Executable, operands: Sequence[Tensor]) -> None:
        if _places(operands) == _places(tensors) and all(plain(t) is t for t in tensors):
            direct_call = executable.direct_call(tensors, plan.extents, plan.output_shapes[0])
            shortcuts.put(key, Shortcut(private.guards_of(tensors), alignment_for(x), direct_call, executable, plan))

    token = plans.observer.set(remember)
    try:
        return forward(*inputs)
    finally:
        plans.observer.reset(token)


def _places(tensors: Sequence[Tensor]) -> list[Hashable]:
    return [(t.device, t.data_ptr(), t.shape, t.stride(), t.itemsize) for t in tensors]
