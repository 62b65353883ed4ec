"""Repeats a layer's op on its buffers as they are stored, with no views, pytrees or checks on the way.

Every step here is paid for by each layer of each token, so a tensor is asked only what can change.
"""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from torch_bridge.runtime import library, plans, private
from torch_bridge.runtime.transfer import CUDA_ALIGNMENT, plain


def call(
    forward: Callable[..., Tensor], options: Hashable, inputs: Sequence[Tensor], stored: Sequence[Tensor | None]
) -> Tensor:
    """`forward(*inputs)`, which must return the result of one op, and depend on nothing but these arguments.

    If that op is seen to take the very bytes of the inputs and of `stored`, in that order, later calls go straight to
    its plan. Layers with the same options and shapes share that.
    """
    tensors, signature = [], [options]
    for t in (*inputs, *stored):
        if t is None:
            signature.append(None)
        else:
            tensors.append(t)
            signature += t.shape, t.dtype, t.device
    if library.is_watched(tensors) or private.is_any_autocast_enabled():
        return forward(*inputs)
    if (found := plans.find(key := tuple(signature))) is not None:
        plan, executable = found
        for index, t in enumerate(tensors):
            if index < len(inputs) or t.data_ptr() % CUDA_ALIGNMENT or not t.is_contiguous():
                tensors[index] = plain(t)
        return executable(tensors, plan.output_shapes)[0]

    def remember(plan: plans.Plan, operands: Sequence[Tensor]) -> None:
        if _places(operands) == _places(tensors):
            plans.plans.put(key, plan)

    token = plans.observer.set(remember)
    try:
        return forward(*inputs)
    finally:
        plans.observer.reset(token)


def _places(tensors: Sequence[Tensor]) -> list[Hashable]:
    return [(t.device, t.data_ptr(), t.shape, t.stride(), t.itemsize) for t in tensors]
