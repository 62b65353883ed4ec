"""What `weight` gives on a packed layer."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from torch_bridge.runtime import private
from torch_bridge.runtime.typing import PyTree

_FACTS = ("dtype", "device", "shape", "ndim", "layout", "is_cuda", "is_cpu", "is_meta")
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _FACTS),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.is_floating_point),
}


class DecodedWeight(Tensor):
    """A tensor that is decoded when its values are first needed, and that reports a write to it or to a view of it."""

    _decode: Callable[[], Tensor]
    _on_write: Callable[[], None]

    @classmethod
    def of(
        cls, like: Tensor, shape: Sequence[int], decode: Callable[[], Tensor], on_write: Callable[[Tensor], None]
    ) -> Self:
        """With the type and device of `like`. `on_write` gets all the new values."""
        values = functools.cache(torch.inference_mode(False)(decode))  # An inference tensor counts no writes.
        return cls._wrapping(like, shape, values, lambda: on_write(values()))

    @classmethod
    def _wrapping(
        cls, like: Tensor, shape: Sequence[int], decode: Callable[[], Tensor], on_write: Callable[[], None]
    ) -> Self:
        weight = private.without_storage(cls, shape, like.dtype, like.device)
        weight._decode, weight._on_write = decode, on_write
        return weight

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., PyTree],
        types: Sequence[type],
        args: Sequence[PyTree] = (),
        kwargs: Mapping[str, PyTree] | None = None,
    ) -> PyTree:
        if func in _NEED_NO_VALUES:
            return super().__torch_function__(func, types, args, kwargs)
        seen: list[tuple[DecodedWeight, Tensor, int]] = []

        def decoded(weight: DecodedWeight) -> Tensor:
            values = weight._decode()
            seen.append((weight, values, private.write_count(values)))
            return values

        own_args, own_kwargs = private.map_instances(cls, decoded, (args, kwargs or {}))
        result = func(*own_args, **own_kwargs)
        for weight, values, writes in seen:
            if private.write_count(values) != writes or (func == Tensor.data.__set__ and weight is args[0]):  # type: ignore[attr-defined]
                weight._on_write()

        def watched(tensor: Tensor) -> Tensor:
            base = next((weight for weight, values, _ in seen if _share_memory(values, tensor)), None)
            return tensor if base is None else cls._wrapping(tensor, tensor.shape, lambda: tensor, base._on_write)

        return private.map_instances(Tensor, watched, result)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self._decode().clone()

    def __reduce_ex__(self, protocol: PyTree) -> PyTree:
        return self._decode().__reduce_ex__(protocol)


def _share_memory(values: Tensor, other: Tensor) -> bool:
    is_plain = type(other) is Tensor and other.layout is torch.strided and not other.requires_grad
    return is_plain and other.untyped_storage() is values.untyped_storage()
