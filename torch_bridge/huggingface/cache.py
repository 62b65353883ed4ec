"""A cache for transformers' models, with a `KVCache` for each layer."""

import functools
from collections.abc import Callable

from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, CacheLayerMixin

from torch_bridge.huggingface.attention import IMPLEMENTATIONS, ToAppend
from torch_bridge.ops import KVCache
from torch_bridge.runtime.buckets import bucket

__all__ = ["PackedCache"]


class PackedCache(Cache):
    """A cache for a transformers model or its `generate`, which keeps keys and values in FP8 or NVFP4.

    Under one of jaxq's attention implementations they are read as they are stored. Under any other, each layer's are
    decoded for each step, which saves the memory but no time.

    Args:
        config: That of a decoder-only model. It must be the model's own, which tells its attention implementation.
        format: "fp8", "nvfp4", "f32", or None for bf16.
        capacity: The tokens that it first has room for. Each time that it grows, it is copied and compiles anew.
        centred: Whether keys are stored less the mean of the prompt's, as by `KVCache.centred_on`.

    Example:
        ```py
        model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="jaxq")
        reply = model.generate(**inputs, cache=torch_bridge.PackedCache(model.config, "fp8"))
        ```
    """

    def __init__(
        self, config: PreTrainedConfig, format: str | None = "fp8", *, capacity: int = 256, centred: bool = True
    ) -> None:
        if not isinstance(config, PreTrainedConfig) or config.is_encoder_decoder:
            raise RuntimeError(f"config is a {type(config).__name__}; pass the config of a decoder-only model")
        KVCache.empty(1, capacity, 1, 16, format, device="meta")  # A bad format is refused now.
        layer = functools.partial(PackedLayer, config.get_text_config(decoder=True), format, capacity, centred)
        super().__init__(layer_class_to_replicate=layer)


class PackedLayer(CacheLayerMixin):
    """`seen` counts padding, as transformers does. `packed` leaves that out, if jaxq's attention appends to it."""

    is_sliding, is_croppable, supports_early_init = False, True, False

    def __init__(self, config: PreTrainedConfig, format: str | None, capacity: int, centred: bool) -> None:
        super().__init__()
        self._config, self._format, self._capacity, self._is_centred = config, format, capacity, centred
        self.reset()

    def reset(self) -> None:
        self.packed: KVCache | None = None
        self.seen, self.is_initialized = 0, False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, heads, tokens, width = key_states.shape
        capacity = self._capacity if tokens <= self._capacity else bucket(tokens)
        self.packed = KVCache.empty(batch, capacity, heads, width, self._format, device=key_states.device)
        self.is_initialized, self._is_read_packed = True, self._attends_in_jaxq()

    def update(
        self, key_states: Tensor, value_states: Tensor, *_args: object, **_options: object
    ) -> tuple[Tensor | ToAppend, Tensor | ToAppend]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        assert self.packed is not None
        if self._is_read_packed != self._attends_in_jaxq():
            raise RuntimeError("this cache was filled under another attention implementation; reset it")
        self.seen += key_states.shape[2]
        if self.seen > self.packed.capacity:
            more = bucket(self.seen) - self.packed.capacity
            self._change(lambda part: functional.pad(part, (0, 0, 0, more)) if part.ndim == 4 else part)
        if self._is_read_packed:
            return ToAppend(key_states, self._append), ToAppend(value_states, self._append)
        packed = self._append(key_states.transpose(1, 2), value_states.transpose(1, 2), None)
        keys, values = (each[:, : self.seen].transpose(1, 2) for each in packed.dequantize(value_states.dtype))
        return keys, values

    def get_mask_sizes(self, query_length: int | Tensor) -> tuple[int, int]:
        """Early releases of transformers 5 pass the queries' positions."""
        return self.seen + (len(query_length) if isinstance(query_length, Tensor) else query_length), 0

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        """There is none."""
        return -1

    get_max_cache_shape = get_max_length

    def crop(self, tokens_to_remove: int | Tensor) -> None:
        """A positive number is how many to keep, as it once was. None of the removed tokens may be padding."""
        change = int(tokens_to_remove)  # Some releases of transformers pass a tensor.
        kept = min(change, self.seen) if change > 0 else max(self.seen + change, 0)
        if self.packed is not None:
            self.packed.lengths.sub_(self.seen - kept).clamp_(min=0)
        self.seen = kept

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change(lambda part: part[indices.to(part.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change(lambda part: part.repeat_interleave(repeats, 0))

    def _append(self, k: Tensor, v: Tensor, counts: Tensor | None) -> KVCache:
        assert self.packed is not None
        if self._is_centred and self.packed.centre is None:
            self.packed.centred_on(k, counts)
        return self.packed.append(k, v, counts)

    def _attends_in_jaxq(self) -> bool:
        return self._config._attn_implementation in IMPLEMENTATIONS

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        if (old := self.packed) is not None:
            keys, values = (tuple(map(change, each)) for each in (old.key_parts, old.value_parts))
            centre = None if old.centre is None else change(old.centre)
            self.packed = KVCache(keys, values, change(old.lengths), old.format, centre)
