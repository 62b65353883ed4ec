"""Repeats a layer's op on its buffers as they are stored, with no views, pytrees or checks on the way."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from torch_bridge.runtime import library, plans, private
from torch_bridge.runtime.transfer import plain


def call(forward: Callable[[Tensor], Tensor], options: Hashable, x: Tensor, stored: Sequence[Tensor | None]) -> Tensor:
    """`forward(x)`, which must return the result of one op, and depend on nothing but these arguments.

    If that op is seen to take the very bytes of x and of `stored`, in that order, later calls go straight to its plan.
    Layers with the same options and shapes share that.
    """
    tensors = [x, *[t for t in stored if t is not None]]
    if not library.is_unwatched(tensors) or private.is_any_autocast_enabled():
        return forward(x)
    signature = (options, *[None if t is None else (t.shape, t.dtype, t.device) for t in (x, *stored)])
    if (found := plans.find(signature)) is not None:
        plan, executable = found
        return executable(list(map(plain, tensors)), plan.output_shapes)[0]

    def remember(plan: plans.Plan, operands: Sequence[Tensor]) -> None:
        if _places(operands) == _places(tensors):
            plans.plans.put(signature, plan)

    token = plans.observer.set(remember)
    try:
        return forward(x)
    finally:
        plans.observer.reset(token)


def _places(tensors: Sequence[Tensor]) -> list[Hashable]:
    return [(t.device, t.data_ptr(), t.shape, t.stride(), t.itemsize) for t in tensors]
