"""A `Packer` that fits the weights, each on inputs that have passed through the layers already packed."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import jaxq
from torch_bridge import ops
from torch_bridge.calibration import batches, hessians
from torch_bridge.calibration.lockstep import Arguments, in_lockstep
from torch_bridge.nn import offloading, stacks
from torch_bridge.nn.linear import PackedWeight, QuantizedLinear
from torch_bridge.nn.packing import Packer, naming, quantized_stack, shared_scale
from torch_bridge.runtime.program import as_runtime_errors
from torch_bridge.runtime.qtensor import QTensor
from torch_bridge.runtime.transfer import to_jax, to_torch
from torch_bridge.runtime.typing import PyTree, TreeFunction


class Fitter(Packer):
    """Without batches, it only searches scales."""

    def __init__(self, plan: jaxq.plan.Plan, model: nn.Module, inputs: Sequence[batches.Batch]) -> None:
        super().__init__(plan)
        self._model, self._inputs, self._fitting = model, inputs, jaxq.calibration.Fitting()
        self._calls: Sequence[Arguments] = ()

    @torch.no_grad()
    def fitted_layers(
        self, act_format: jaxq.Format | None, is_static: bool, progress: batches.Progress | None
    ) -> dict[str, nn.Module]:
        """The replacement of each module. The model is left as it was."""
        if is_static and (stack := next((name for name in self.formats if self._plan[name].weight.stacking), None)):
            raise RuntimeError(f"experts such as {stack} take no static scales; skip them, or keep activations dynamic")
        layers: dict[str, nn.Module] = {}
        weights: dict[nn.Module, list[str]] = {}
        for name in self.formats:
            weights.setdefault(self._module_of(name), []).append(name)
        total = len(weights)

        def visit(module: nn.Module, calls: list[Arguments]) -> TreeFunction:
            self._calls = calls
            self.add_model(self._model, weights.pop(module))
            layers.update(own := self.layers(self._model, act_format))
            for name, layer in own.items():
                if act_format and is_static and calls and isinstance(layer, QuantizedLinear):
                    with naming(name):
                        layer.act_scale = _static_scale(calls, act_format).to(layer.packed.codes.device)
            if progress:
                progress(total - len(weights), total)
            return _stand_in(next(iter(own.values())), offloading.is_offloaded(module))

        with self._fitting, batches.evaluating(self._model):
            if self._inputs:
                in_lockstep(
                    [functools.partial(batches.call, self._model, each) for each in self._inputs], [*weights], visit
                )
            for module in list(weights):
                visit(module, [])
        return layers

    def add(self, name: str, values: Tensor) -> None:
        weight, format, own_name = self._plan[name].weight, self.formats[name], name.rpartition(".")[2]
        with naming(name), as_runtime_errors():
            if values.is_meta:
                raise RuntimeError("it is on the meta device, so it has no values to fit; load the model first")
            if weight.stacking:
                members = stacks.members_of(values.detach(), own_name, weight.stacking)
                q = quantized_stack([self._expert(name, number, each) for number, each in enumerate(members)])
            else:
                matrix = values.detach().T if weight.is_transposed else values.detach()
                hessian = hessians.of_linear(self._calls, matrix) if self._inputs else None
                q = self._fit(name, matrix, hessian, shared_scale(list(map(self._matrix, self.group_of(name))), format))
        self._packed[name] = PackedWeight(q)

    def _expert(self, name: str, expert: int, members: Tensor) -> list[QTensor]:
        stack, hessian = name.rpartition(".")[2], None
        if self._inputs:
            hessian = hessians.of_expert(self._module_of(name), self._calls, stack, expert, members[0])
        scale = shared_scale(list(members), self.formats[name])
        return [self._fit(name, each, hessian, scale) for each in members]

    def _fit(self, name: str, matrix: Tensor, hessian: Tensor | None, scale: float | None) -> QTensor:
        moments = None if hessian is None else to_jax(hessian)
        return to_torch(self._fitting.fit(name, to_jax(matrix), self.formats[name], hessian=moments, scale=scale))

    def _matrix(self, name: str) -> Tensor:
        with offloading.onloaded(module := self._module_of(name)):
            return module.get_parameter("weight").detach()

    def _module_of(self, name: str) -> nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])


def _static_scale(calls: Sequence[Arguments], act_format: jaxq.Format) -> Tensor:
    """That of the largest input, as `QuantizedLinear` holds it."""
    largest = torch.stack([ops.amax(x).float() for x, *_ in calls]).max()
    if not 0 < largest < torch.inf:
        raise RuntimeError(f"its largest input is {largest.item()}, which gives no scale; use other batches")
    q = ops.quantize(largest.expand(1, 2), act_format)
    return (q.scales if q.global_scale is None else q.global_scale).reshape(()).view(torch.int32).clone()


def _stand_in(layer: nn.Module, is_offloaded: bool) -> TreeFunction:
    """For a module whose accelerate hook would have moved its inputs, and any offloaded weights."""
    device = next(layer.buffers()).device
    home = "cpu" if is_offloaded else device
    layer.to(home)

    def forward(*arguments: PyTree) -> PyTree:
        result = layer.to(device)(*(each.to(device) if isinstance(each, Tensor) else each for each in arguments))
        layer.to(home)
        return result

    return forward
