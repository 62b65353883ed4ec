"""How autograd and torch's compilers see a program: as the custom op `jaxq::call`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_bridge import private, runtime, symbolic
from torch_bridge.program import Program, named

_ORDINARY = {Tensor, torch.nn.Parameter}

# A traced graph holds only a program's name, and may run at any later time.
_traced: set[Program] = set()


def apply(program: Program, tensors: list[Tensor], differentiable: bool = True) -> Sequence[Tensor]:
    """`call`, without the dispatcher where nothing could tell: it takes longer than all the rest."""
    if private.is_intercepted() or not _ORDINARY.issuperset(map(type, tensors)):
        return call(tensors if differentiable else [t.detach() for t in tensors], program.name)
    if differentiable and torch.is_grad_enabled() and True in [t.requires_grad for t in tensors]:
        return _Eager.apply(program, *tensors)
    return runtime.run(program, tensors)


@torch.library.custom_op("jaxq::call", mutates_args=())
def call(tensors: list[Tensor], program: str) -> list[Tensor]:
    return runtime.run(named(program), tensors)


@call.register_fake
def _(tensors: list[Tensor], program: str) -> list[Tensor]:
    _traced.add(named(program))
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in symbolic.outputs(named(program), tensors)]


def _save(ctx: Any, program: Program, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    ctx.program = program
    ctx.wanted = "".join(["01"[t.requires_grad] for t in tensors])
    ctx.has_cotangent = [t.is_floating_point() or t.is_complex() for t in outputs]
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, cotangents: Sequence[Tensor]) -> list[Tensor | None]:
    real = [each for each, has_cotangent in zip(cotangents, ctx.has_cotangent, strict=True) if has_cotangent]
    gradients = iter(apply(ctx.program.pull_back(ctx.wanted), [*ctx.saved_tensors, *real]))
    return [next(gradients) if flag == "1" else None for flag in ctx.wanted]


call.register_autograd(
    lambda ctx, cotangents: (_gradients(ctx, cotangents), None),
    setup_context=lambda ctx, inputs, output: _save(ctx, named(inputs[1]), inputs[0], output),
)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = runtime.run(program, tensors)
        _save(ctx, program, tensors, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, cotangents)
