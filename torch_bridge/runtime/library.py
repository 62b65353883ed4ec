"""How autograd and torch's compilers see a program: as the custom op `jaxq::call`."""

from collections.abc import Sequence

import torch
from jax.tree_util import PyTreeDef
from torch import Tensor

from torch_bridge.runtime import plans, private, symbolic
from torch_bridge.runtime.program import Program, named
from torch_bridge.runtime.typing import AutogradContext

_ORDINARY = {Tensor, torch.nn.Parameter}

# A traced graph holds only a program's name, and may run at any later time, so these are kept for good.
_traced: dict[Program, PyTreeDef] = {}


def apply(program: Program, tensors: list[Tensor], differentiable: bool = True) -> tuple[PyTreeDef, Sequence[Tensor]]:
    """The result's structure and leaves. The dispatcher is slower than all the rest, so is skipped if it can be."""
    if private.has_tangents(tensors):
        raise RuntimeError(f"{program} has no forward-mode derivative; use backward, or detach its inputs")
    if _needs_the_dispatcher(tensors):
        outputs = call(tensors if differentiable else [t.detach() for t in tensors], program.name)
        return symbolic.result(program, tensors).structure, outputs
    if differentiable and _needs_gradients(tensors):
        structure, *outputs = _Eager.apply(program, *tensors)
        return structure, outputs
    return plans.run(program, tensors)


def is_watched(tensors: list[Tensor]) -> bool:
    """Whether some part of torch has to learn of a call on these."""
    return _needs_the_dispatcher(tensors) or _needs_gradients(tensors) or private.has_tangents(tensors)


def _needs_the_dispatcher(tensors: list[Tensor]) -> bool:
    return private.is_intercepted() or not _ORDINARY.issuperset(map(type, tensors))


def _needs_gradients(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and True in [t.requires_grad for t in tensors]


def traced_structure(program: str) -> PyTreeDef:
    """That of the result of this program's latest call on fake tensors."""
    return _traced[named(program)]


@torch.library.custom_op("jaxq::call", mutates_args=())
def call(tensors: list[Tensor], program: str) -> list[Tensor]:
    return plans.run(named(program), tensors)[1]


@call.register_fake
def _(tensors: list[Tensor], program: str) -> list[Tensor]:
    _traced[named(program)], leaves = symbolic.result(named(program), tensors)
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in leaves]


def _save(ctx: AutogradContext, program: Program, tensors: Sequence[Tensor]) -> None:
    ctx.program = program
    ctx.wanted = "".join(["01"[t.requires_grad] for t in tensors])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)


def _gradients(ctx: AutogradContext, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    if not (given := [each for each in cotangents if each is not None]):
        return [None] * len(ctx.wanted)
    program = ctx.program.pull_back(ctx.wanted + "/" + "".join(["01"[each is not None] for each in cotangents]))
    gradients = iter(apply(program, [*ctx.saved_tensors, *given])[1])
    return [next(gradients) if flag == "1" else None for flag in ctx.wanted]


call.register_autograd(
    lambda ctx, cotangents: (_gradients(ctx, cotangents), None),
    setup_context=lambda ctx, inputs, output: _save(ctx, named(inputs[1]), inputs[0]),
)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, program: Program, *tensors: Tensor) -> tuple[PyTreeDef | Tensor, ...]:
        structure, outputs = plans.run(program, tensors)
        _save(ctx, program, tensors)
        return structure, *outputs

    @staticmethod
    def backward(ctx: AutogradContext, _: None, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, cotangents)
