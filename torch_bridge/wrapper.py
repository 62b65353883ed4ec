"""Calls a JAX function on torch tensors, through DLPack."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch

import jaxq
from torch_bridge.devices import jax_device
from torch_bridge.dtypes import to_jax_dtype
from torch_bridge.qtensor import QTensor, as_qarray, as_qtensor
from torch_bridge.transfer import to_jax, to_torch

Flat = Callable[..., list[jax.Array]]


def wrap(fn: Callable[..., Any], *, differentiable: bool = True) -> Callable[..., Any]:
    """A JAX function as a torch function. Arguments other than tensors reach it as they are."""

    @functools.lru_cache(256, typed=True)
    def specialize(structure: Any, *constants: Any) -> Callable[..., Any]:
        def call(*arrays: jax.Array) -> Any:
            remaining = iter(arrays)
            leaves = [
                next(remaining) if each is None else to_jax_dtype(each) if isinstance(each, torch.dtype) else each
                for each in constants
            ]
            args, kwargs = _convert(jax.tree.unflatten(structure, leaves), QTensor, as_qarray)
            return _convert(fn(*args, **kwargs), jaxq.QArray, as_qtensor)

        return jax.jit(call)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        tensors = [leaf if differentiable else leaf.detach() for leaf in leaves if isinstance(leaf, torch.Tensor)]
        function = specialize(structure, *(None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves))
        structures = []

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            outputs, output_structure = jax.tree.flatten(function(*arrays))
            structures.append(output_structure)
            return outputs

        outputs = _Call.apply(flat, *tensors)
        return jax.tree.unflatten(structures[0], outputs)

    return wrapped


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Flat, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(*tensors)
        return tuple(_run(function, *tensors))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        wanted, count = ctx.needs_input_grad[1:], len(ctx.saved_tensors)

        def pull_back(*arrays: jax.Array) -> list[jax.Array]:
            gradients = jax.vjp(ctx.function, *arrays[:count])[1](list(arrays[count:]))
            return [gradient for gradient, is_wanted in zip(gradients, wanted, strict=True) if is_wanted]

        gradients = iter(_run(pull_back, *ctx.saved_tensors, *cotangents))
        return None, *(next(gradients) if is_wanted else None for is_wanted in wanted)


def _run(function: Flat, *tensors: torch.Tensor) -> list[torch.Tensor]:
    devices = {tensor.device for tensor in tensors}
    if len(devices) != 1:
        raise RuntimeError(f"the tensors are on {sorted(map(str, devices))}; put them all on one device")
    is_wide = any(tensor.dtype.itemsize >= 8 for tensor in tensors)
    with jax.default_device(jax_device(*devices)), jax.enable_x64(is_wide):
        try:
            outputs = function(*map(to_jax, tensors))
        except (TypeError, ValueError) as error:
            raise RuntimeError(str(error)) from error
    # Waiting for the results lets the caller overwrite its inputs, and cloning gives them to torch's allocator.
    results = [to_torch(output).clone() for output in outputs]
    if tensors[0].is_cuda:
        torch.cuda.current_stream(*devices).synchronize()
    return results


def _convert(tree: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    return jax.tree.map(
        lambda node: convert(node) if isinstance(node, kind) else node,
        tree,
        is_leaf=lambda node: isinstance(node, kind),
    )
