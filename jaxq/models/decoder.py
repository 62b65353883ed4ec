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
    """A causal language model, from `jaxq.models.load`. It is a pytree, so pass it to `jit` as an argument.

    Attributes:
        config: All that is not an array.
        embedding: [vocabulary, hidden], in the type of the activations.
        layers: Each is a pytree too.
        norm: The weight of the last RMSNorm.
        head: None if the embedding serves as the head.
        mesh: If there is one, its last axis splits the heads, and the hidden values or the experts.
    """

    config: Config = dataclasses.field(metadata={"static": True})
    embedding: jax.Array
    layers: tuple[Layer, ...]
    norm: jax.Array
    head: Linear | None
    mesh: Mesh | None = dataclasses.field(default=None, metadata={"static": True})

    def __call__(self, tokens: ArrayLike) -> jax.Array:
        """From [batch, tokens] to f32 logits, [batch, tokens, vocabulary]. Pad sequences at their ends."""
        return self.logits(self.hidden(tokens)[0])

    def extend(self, caches: Caches, tokens: ArrayLike, counts: ArrayLike | None = None) -> tuple[jax.Array, Caches]:
        """The logits of tokens that follow those in the caches, and the caches with them.

        `counts` says how many of each sequence's tokens are real. Donate the caches to `jit`, to write them in place.
        """
        hidden, caches = self.hidden(tokens, caches, counts)
        return self.logits(hidden), caches

    def hidden(
        self, tokens: ArrayLike, caches: Caches = (), counts: ArrayLike | None = None
    ) -> tuple[jax.Array, Caches]:
        """The same up to the last layer's result."""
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
        head = self.head or Linear("lm_head", self.embedding)
        return head(rms_norm(hidden, self.norm, self.config.epsilon), dtype=np.dtype(np.float32))

    def empty_caches(self, batch: int, capacity: int, format: str | None = None) -> Caches:
        """One for each layer: in bf16, or f32 for a model in f32. With a format, keys are centred on the prompt's."""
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
        """The layers' projections and experts, by their names. Fused ones end in `qkv_proj` and `gate_up_proj`."""
        return {
            f"{layer_name(number)}.{name}": module
            for number, layer in enumerate(self.layers)
            for name, module in layer.modules().items()
        }

    def with_adapters(self, adapters: Mapping[str, Adapter]) -> Self:
        """The model in which `adapters[name](x)` is added to the result of each of those `modules`.

        The arrays of an adapter that is a pytree, such as a `jax.tree_util.Partial`, become leaves of the model.
        """
        modules = self._modules_with(adapters)

        def adapted(module: Linear | Mixture, adapter: Adapter) -> Linear | Mixture:
            adapter = jax.tree_util.Partial(adapter) if jax.tree_util.all_leaves([adapter]) else adapter
            return dataclasses.replace(module, adapters=(*module.adapters, adapter))

        return self.with_modules({name: adapted(modules[name], each) for name, each in adapters.items()})

    def with_modules(self, modules: Mapping[str, Linear | Mixture]) -> Self:
        self._modules_with(modules)

        def replaced(number: int, layer: Layer) -> Layer:
            return layer.with_modules(
                {name: modules.get(f"{layer_name(number)}.{name}", own) for name, own in layer.modules().items()}
            )

        return dataclasses.replace(self, layers=tuple(replaced(*each) for each in enumerate(self.layers)))

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def _modules_with(self, names: Iterable[str]) -> dict[str, Linear | Mixture]:
        modules = self.modules()
        if unknown := [name for name in names if name not in modules]:
            raise ValueError(f"the model has no module {unknown[0]!r}; `model.modules()` lists them")
        return modules

    def __repr__(self) -> str:
        return f"Decoder({self.config.model_type}, {len(self.layers)} layers)"
