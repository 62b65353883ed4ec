"""`Decoder`."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike

from jaxq.models.config import Config
from jaxq.models.layers import Adapter, Layer, Linear, Mixture, rms_norm
from jaxq.ops.attention.cache import KVCache
from jaxq.runtime import arguments

Caches = Sequence[KVCache]

run_layer = jax.jit(Layer.__call__, static_argnums=1)  # So that like layers are traced once.


def layer_name(number: int) -> str:
    return f"model.layers.{number}"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Decoder:
    """A causal language model in plain JAX, which `load` returns. It is a pytree, so pass it to `jit` as an argument.

    Attributes:
        config: All that is not an array.
        embedding: `[vocabulary, hidden]`, in the type of the activations.
        layers: Each is a pytree too.
        norm: `[hidden]`, the weight of the last RMSNorm.
        head: The projection to logits, or None if the embedding serves as that.
        mesh: If there is one, its last axis splits the heads, and the hidden values or the experts.

    Example:
        ```py
        model = jaxq.models.load("HuggingFaceTB/SmolLM2-135M-Instruct", format="nvfp4")
        caches = model.empty_caches(batch=1, capacity=64)
        logits, caches = model.extend(caches, [[1, 4093, 198]])
        logits, caches = model.extend(caches, logits[:, -1:].argmax(-1))
        ```
    """

    config: Config = dataclasses.field(metadata={"static": True})
    embedding: jax.Array
    layers: tuple[Layer, ...]
    norm: jax.Array
    head: Linear | None
    mesh: Mesh | None = dataclasses.field(default=None, metadata={"static": True})

    def __call__(self, tokens: ArrayLike) -> jax.Array:
        """Computes the logits of whole sequences, without a cache.

        Args:
            tokens: Integers, `[batch, tokens]`. Pad shorter sequences at their ends.

        Returns:
            f32 `[batch, tokens, vocabulary]`.
        """
        return self.logits(self.hidden(tokens)[0])

    def extend(self, caches: Caches, tokens: ArrayLike, counts: ArrayLike | None = None) -> tuple[jax.Array, Caches]:
        """Computes the logits of tokens that follow those in the caches, and appends them to the caches.

        Args:
            caches: From `empty_caches`, or from the last call. Donate them to `jit`, to write them in place.
            tokens: Integers, `[batch, tokens]`.
            counts: `[batch]`: how many of each sequence's tokens are real. By default all are.

        Returns:
            The logits, f32 `[batch, tokens, vocabulary]`, and the new caches.
        """
        hidden, caches = self.hidden(tokens, caches, counts)
        return self.logits(hidden), caches

    def hidden(
        self, tokens: ArrayLike, caches: Caches = (), counts: ArrayLike | None = None
    ) -> tuple[jax.Array, Caches]:
        """Does what `extend` does, but stops at the last layer's result, `[batch, tokens, hidden]`."""
        x = self.embed(tokens)
        if not caches:
            angles = self.config.rope.from_start(x)
            for layer in self.layers:
                x, _ = run_layer(layer, self.config, x, angles)
            return x, ()
        angles = self.config.rope.at(caches[0].lengths[:, None] + jnp.arange(x.shape[1], dtype=np.int32)[None])
        counts, extended = None if counts is None else jnp.asarray(counts), []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = run_layer(layer, self.config, x, angles, cache, counts)
            extended.append(cache)
        return x, extended

    def embed(self, tokens: ArrayLike) -> jax.Array:
        """Looks up the embeddings of tokens: from `[batch, tokens]` to `[batch, tokens, hidden]`."""
        if isinstance(tokens, list | tuple) and len(set(map(np.shape, tokens))) > 1:
            raise ValueError("the sequences in tokens have different lengths; pad them at their ends")
        tokens = np.asarray(tokens) if isinstance(tokens, list | tuple) else tokens
        ids = arguments.integers("tokens", tokens, 0, len(self.embedding) - 1)
        if ids.ndim != 2 or not ids.size:
            raise ValueError(f"tokens has shape {ids.shape}, but must be [batch, tokens], with at least one")
        sharding = jax.typeof(ids).sharding
        rows = self.embedding.at[ids]
        return rows.get(mode="fill", wrap_negative_indices=False, out_sharding=sharding if any(sharding.spec) else None)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Applies the last norm and the head: from `[..., hidden]` to f32 `[..., vocabulary]`."""
        head = self.head or Linear("lm_head", self.embedding)
        return head(rms_norm(hidden, self.norm, self.config.epsilon), dtype=np.dtype(np.float32))

    def empty_caches(self, batch: int, capacity: int, format: str | None = None) -> Caches:
        """Makes an empty `KVCache` for each layer.

        Args:
            batch: The number of sequences.
            capacity: The most tokens in each.
            format: "fp8" or "nvfp4", in which keys are centred on the prompt's. By default the caches are bf16, or
                f32 for a model in f32.
        """
        shape = batch, self.config.kv_heads, self.config.width

        def empty() -> KVCache:
            cache = KVCache.empty(
                batch, capacity, *shape[1:], format or ("f32" if self.embedding.dtype == np.float32 else None)
            )
            cache = dataclasses.replace(cache, centre=jnp.zeros(shape, np.float32) if format else None)
            if (mesh := self.mesh) is None:
                return cache
            specs = cache.specs(heads=mesh.axis_names[-1])
            return jax.device_put(cache, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))

        return [empty() for _ in self.layers]

    def modules(self) -> dict[str, Linear | Mixture]:
        """Returns the layers' projections and experts, by their names in the checkpoint.

        Projections that were fused have names that end in `qkv_proj` and `gate_up_proj`.
        """
        return {
            f"{layer_name(number)}.{name}": module
            for number, layer in enumerate(self.layers)
            for name, module in layer.modules().items()
        }

    def with_adapters(self, adapters: Mapping[str, Adapter]) -> Self:
        """Returns a model in which a function of a module's input is added to its result, as in LoRA.

        Args:
            adapters: Such a function for some of the names in `modules()`. If it is a pytree, as a
                `jax.tree_util.Partial` is, its arrays become leaves of the model.
        """
        modules = self._modules_with(adapters)

        def adapted(module: Linear | Mixture, adapter: Adapter) -> Linear | Mixture:
            adapter = jax.tree_util.Partial(adapter) if jax.tree_util.all_leaves([adapter]) else adapter
            return dataclasses.replace(module, adapters=(*module.adapters, adapter))

        return self.with_modules({name: adapted(modules[name], each) for name, each in adapters.items()})

    def with_modules(self, modules: Mapping[str, Linear | Mixture]) -> Self:
        """Returns a model that has these modules in place of those of the same names in `modules()`."""
        self._modules_with(modules)

        def replaced(number: int, layer: Layer) -> Layer:
            return layer.with_modules(
                {name: modules.get(f"{layer_name(number)}.{name}", own) for name, own in layer.modules().items()}
            )

        return dataclasses.replace(self, layers=tuple(replaced(*each) for each in enumerate(self.layers)))

    @property
    def nbytes(self) -> int:
        """The bytes that all its weights take."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def _modules_with(self, names: Iterable[str]) -> dict[str, Linear | Mixture]:
        modules = self.modules()
        if unknown := [name for name in names if name not in modules]:
            raise ValueError(f"the model has no module {unknown[0]!r}; `model.modules()` lists them")
        return modules

    def __repr__(self) -> str:
        return f"Decoder({self.config.model_type}, {len(self.layers)} layers)"
