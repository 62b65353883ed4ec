"""FSDP2's all-gather in FP8: each rank rounds its shard of a weight by the scale of the whole."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import torch
from torch import Tensor, nn

import jaxq
from torch_bridge.nn import fsdp
from torch_bridge.nn.linear import say_once
from torch_bridge.runtime import private
from torch_bridge.runtime.typing import PyTree
from torch_bridge.runtime.wrapper import define_op

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy

Recipe = jaxq.training.Recipe

_ONLY_CODES = "FSDP gathers this weight as FP8; for its wide values, pass fp8_gather=False to train_model"
# With these FSDP pads, offloads and fetches a shard.
_KEEP_THE_CLASS = {Tensor.new_zeros, Tensor.narrow, Tensor.cpu, Tensor.pin_memory, Tensor.to}
_VIEWS = {getattr(torch.ops.aten, name).default for name in ("alias", "as_strided", "detach", "permute", "t")}

_settled: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def suits(recipe: Recipe) -> bool:
    """Only with one scale for the tensor do the same codes serve both passes, however the shards are cut."""
    return recipe.on_fp8_cores and recipe.weight.per_tensor


def mark(weight: object, *, gathers_fp8: bool) -> None:
    """Tells FSDP how to gather a weight, if it is sharded. Its memory stays the same."""
    if fsdp.is_sharded(weight):
        is_cut_once = sum(not each.is_replicate() for each in weight.placements) == 1
        private.set_local_class(weight, WeightShard if gathers_fp8 and is_cut_once else Tensor)


def _falls_back(layer: nn.Module) -> bool:
    """Only at its first gather is it known that a weight was tied later, or is resharded in a way that has no hooks."""
    if layer in _settled:
        return False
    owners, reshards_to_fewer_ranks = private.gather_of(layer)
    if len(owners) == 1 and not reshards_to_fewer_ranks:
        _settled.add(layer)
        return False
    for each in owners:
        if hasattr(each, "gathers_fp8"):
            vars(each)["gathers_fp8"] = False
    mark(layer.weight, gathers_fp8=False)
    return True


class WeightShard(Tensor):
    """A plain tensor with FSDP's two hooks. What optimizers and state dicts make of it is plain."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., PyTree],
        types: Sequence[type],
        args: Sequence[PyTree] = (),
        kwargs: Mapping[str, PyTree] | None = None,
    ) -> PyTree:
        with private.without_torch_function():
            result = func(*args, **kwargs or {})
        return result.as_subclass(cls) if func in _KEEP_THE_CLASS and isinstance(args[0], cls) else result

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: PyTree) -> PyTree:
        return self.detach().__reduce_ex__(protocol)

    def fsdp_pre_all_gather(
        self,
        mesh: "DeviceMesh",
        whole_shape: torch.Size,
        whole_stride: Sequence[int],
        layer: nn.Module,
        policy: "MixedPrecisionPolicy",
    ) -> tuple[tuple[Tensor], tuple[Tensor, torch.dtype] | None]:
        """The codes as bytes, since gloo has no FP8, and what `fsdp_post_all_gather` needs beside them."""
        shard = self.detach().to(policy.param_dtype or self.dtype)
        rows = math.ceil(whole_shape[0] / mesh.size())
        if shard.shape[1] == whole_shape[1] and len(shard) < rows:  # Only rows are ever cut unevenly.
            shard = nn.functional.pad(shard, (0, 0, 0, rows - len(shard)))
        if _falls_back(layer):
            return (shard,), None
        # A scale grows with the amax, so the largest of each is the whole weight's.
        measures = _measures(shard, layer.scaling, layer.recipe).clone()
        torch.distributed.all_reduce(measures.view(torch.int32), torch.distributed.ReduceOp.MAX, mesh.get_group())
        codes = _codes(shard, measures, layer.recipe)
        return (codes.view(torch.uint8),), (measures, codes.dtype)

    def fsdp_post_all_gather(
        self,
        gathered: tuple[Tensor],
        notes: tuple[Tensor, torch.dtype],
        dtype: torch.dtype,
        *,
        out: "GatheredWeight | None" = None,
    ) -> "tuple[GatheredWeight, tuple[()]] | None":
        """After the first time, FSDP has already refilled the memory of `out`'s codes."""
        measures, codes_dtype = notes
        if measures.is_cuda:  # It was made on FSDP's stream, which would reuse its memory too soon.
            measures.record_stream(torch.cuda.current_stream())
        if out is None:
            return GatheredWeight.of(gathered[0].view(codes_dtype), measures.clone(), dtype), ()
        out.measures.data.copy_(measures)  # Autograd has saved it, and must not count this as a write.
        return None


class GatheredWeight(Tensor):
    """A weight while FSDP has it gathered. It has the type and the gradient of a wide one, but only codes for values.

    Attributes:
        codes: FP8.
        measures: f32 [2]: their scale, and the amax before rounding.
    """

    codes: Tensor
    measures: Tensor

    @classmethod
    def of(cls, codes: Tensor, measures: Tensor, dtype: torch.dtype) -> Self:
        weight = private.without_storage(cls, codes.shape, dtype, codes.device, codes.stride())
        weight.codes, weight.measures = codes, measures
        return weight

    @classmethod
    @torch.compiler.disable  # After a graph break, TorchDynamo would trace into it.
    def __torch_dispatch__(
        cls,
        func: Callable[..., PyTree],
        types: Sequence[type],
        args: Sequence[PyTree] = (),
        kwargs: Mapping[str, PyTree] | None = None,
    ) -> Tensor:
        weight, *others = args
        if func in _VIEWS:
            return cls.of(func(weight.codes, *others, **kwargs or {}), weight.measures, weight.dtype)
        if func is torch.ops.aten.zeros_like.default:  # FSDP's gradient for a weight that was not used.
            return weight.codes.new_zeros(weight.shape, dtype=(kwargs or {}).get("dtype", weight.dtype))
        if isinstance(weight, cls) and private.writes(func):
            raise RuntimeError(f"cannot run {func}: {_ONLY_CODES}")
        say_once(f"a layer's weight was read outside its own product, and gave rounded values: {_ONLY_CODES}")
        own_args, own_kwargs = private.map_instances(cls, cls._decoded, (args, kwargs or {}))
        return func(*own_args, **own_kwargs)

    def _decoded(self) -> Tensor:
        return (self.codes.float() * self.measures[0]).to(self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "measures"], self.dtype

    @staticmethod
    def __tensor_unflatten__(parts: Mapping[str, Tensor], dtype: torch.dtype, *_layout: object) -> "GatheredWeight":
        return GatheredWeight.of(parts["codes"], parts["measures"], dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight({tuple(self.shape)}, {self.dtype} as {self.codes.dtype})"


def parts_of(weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """A gathered weight's codes and measures, or a wide one and None."""
    return (weight.codes, weight.measures) if isinstance(weight, GatheredWeight) else (weight, None)


def from_parts(w: jax.Array, measures: jax.Array | None, recipe: Recipe) -> jax.Array | jaxq.QArray:
    return w if measures is None else jaxq.QArray(w, measures[:1, None], None, recipe.weight)


def scales_of(state: jax.Array | None, recipe: Recipe) -> jax.Array | None:
    return None if state is None else jaxq.training.scales_of(state.view("float32"), recipe)


def _measures_in_jax(shard: jax.Array, state: jax.Array | None, recipe: Recipe) -> jax.Array:
    amax = jaxq.amax(shard).reshape(1, 1)  # As a weight, it has the shard's scale.
    scale = jaxq.training.quantized_weight(amax, recipe, scales=scales_of(state, recipe)).scales
    return jnp.append(scale, amax)


_measures = define_op("training.measures", _measures_in_jax, differentiable=False)
_codes = define_op(
    "training.codes",
    lambda shard, measures, recipe: jaxq.quantize(shard, recipe.weight, scale=measures[0]).codes,
    differentiable=False,
)
