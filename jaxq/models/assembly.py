"""Makes a `Decoder` of a checkpoint's tensors."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxq.checkpoint import parting
from jaxq.checkpoint.entries import Tensor
from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.experts import load_experts
from jaxq.checkpoint.reader import Checkpoint
from jaxq.formats.format import Format
from jaxq.formats.joining import concatenate
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.sharding import shard
from jaxq.formats.typing import PyTree
from jaxq.models.config import Config
from jaxq.models.decoder import Decoder, layer_name
from jaxq.models.layers import Attention, Layer, Linear, Mixture, Mlp
from jaxq.ops.experts.weights import Experts, stack
from jaxq.ops.quantize import dequantize
from jaxq.plan.weights import weights_by_name
from jaxq.runtime import arguments

_EMBEDDING = "model.embed_tokens.weight"
_NEEDLESS = ".inv_freq", ".input_scale", ".input_scale_ub", ".k_scale", ".v_scale", ".kv_scale"
_ROWS, _COLUMNS = 0, 1


@dataclasses.dataclass
class Assembly:
    """It reads each tensor once, and refuses a checkpoint in which any is left over.

    Attributes:
        tensors: The checkpoint's own, or what a conversion makes of them.
        fuses: Whether projections that share an input become one, where no value changes by that.
    """

    config: Config
    checkpoint: Checkpoint
    tensors: Mapping[str, Tensor]
    dtype: np.dtype | None = None
    act_format: Format | None = None
    mesh: Mesh | None = None
    fuses: bool = True

    def __post_init__(self) -> None:
        if self.mesh and self.config.kv_heads % (ways := self.mesh.axis_sizes[-1]):
            raise ValueError(
                f"the mesh's last axis has {ways} devices, which cannot share {self.config.kv_heads} KV heads"
            )
        self._unread = dict.fromkeys(self.tensors)

    def decoder(self) -> Decoder:
        embedding = self._read(_EMBEDDING)
        embedding = dequantize(embedding) if isinstance(embedding, QArray) else embedding
        self.dtype = self.dtype or arguments.dtype("the embedding's type", embedding.dtype)
        layers = tuple(map(self.layer, range(len(self.config.windows))))
        is_tied = self.checkpoint.config.get("tie_word_embeddings") and "lm_head.weight" not in self.tensors
        head = None if is_tied else self._placed_linear(self._linear("", "lm_head"), None)
        norm = self._array("model.norm.weight")
        if left := [name for name in self._unread if not name.endswith(_NEEDLESS)]:
            raise CheckpointError(
                f"{self.checkpoint.folder} has {left[0]!r}, which a {self.config.model_type} has no use for"
            )
        return Decoder(self.config, self._placed(self._cast(embedding)), layers, norm, head, self.mesh)

    def layer(self, number: int) -> Layer:
        name, window = layer_name(number), self.config.windows[number]
        norms = (self._array(f"{name}.{each}_layernorm.weight") for each in ("input", "post_attention"))
        router = self.config.family.router
        is_mixture = router and f"{name}.mlp.{router}.weight" in self.tensors
        return Layer(
            next(norms), self._attention(name, window), next(norms), (self._mixture if is_mixture else self._mlp)(name)
        )

    def _attention(self, layer: str, window: int | None) -> Attention:
        config, name = self.config, f"{layer}.self_attn"
        qkv = [self._linear(layer, f"self_attn.{each}_proj") for each in "qkv"]
        for each, heads in zip(qkv, (config.heads, config.kv_heads, config.kv_heads), strict=True):
            if each.weight.shape[0] != heads * config.width:
                raise CheckpointError(
                    f"{self.checkpoint.folder}: {layer}.{each.name} has shape {each.weight.shape}, "
                    f"but its config gives it {heads} heads of {config.width}"
                )
        norms = (self._array(f"{name}.{each}_norm.weight") for each in "qk")
        return Attention(
            self._joined("self_attn.qkv_proj", qkv),
            self._placed_linear(self._linear(layer, "self_attn.o_proj"), _COLUMNS),
            (next(norms), next(norms)) if config.family.norms_heads else None,
            self._array(f"{name}.sinks", _ROWS) if config.family.has_sinks else None,
            window,
        )

    def _mlp(self, layer: str) -> Mlp:
        gate, up, down = (self._linear(layer, f"mlp.{each}_proj") for each in ("gate", "up", "down"))
        return Mlp(self._joined("mlp.gate_up_proj", [gate, up]), self._placed_linear(down, _COLUMNS))

    def _mixture(self, layer: str) -> Mixture:
        router, module = self._linear(layer, f"mlp.{self.config.family.router}"), f"{layer}.mlp.experts"
        names, count = [name for name in self._unread if name.startswith(f"{module}.")], router.weight.shape[0]
        if f"{module}.gate_up_proj.weight" in self.tensors:
            experts = load_experts(self.checkpoint, module, variant=self.config.variant)
            for name in names:
                del self._unread[name]
        else:
            try:
                experts = self._experts(module, count, self._parted(names))
            except CheckpointError:
                raise
            except ValueError as error:
                cure = "give all its gate and up matrices one format, and its down matrices one"
                raise CheckpointError(f"{self.checkpoint.folder}: in {module}, {error}; {cure}") from error
        if len(experts) != count:
            raise CheckpointError(
                f"{self.checkpoint.folder}: {module} has {len(experts)} experts, but its router {count}"
            )
        experts = jax.tree.map(self._cast, experts, is_leaf=lambda node: isinstance(node, QArray))
        if isinstance(experts.down, QArray):
            experts.variant = experts.variant._replace(act_format=self._experts_act_format(module))
        placed = jax.tree.map(lambda leaf: self._placed(leaf, _ROWS if leaf.shape[:1] == (count,) else None), experts)
        return Mixture(self._placed_linear(router, None), placed)

    def _parted(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Each expert's matrices and biases, whether or not they are stored as wide stacks."""
        tensors = {name: self._read(name) for name in names if not name.endswith(_NEEDLESS)}
        wide = {name: np.asarray(each) for name, each in tensors.items() if each.ndim > 2 or name.endswith("_bias")}
        stacks = [each for each in weights_by_name(wide, self.checkpoint.config) if each.stacking]
        parts = {part.name: part.of(wide[part.source]) for each in stacks for part in parting.parts_of(each, wide)}
        return {**parts} if parts else tensors

    def _experts(self, module: str, count: int, tensors: dict[str, Tensor]) -> Experts:
        def stacks(kind: str) -> PyTree:
            names = (
                [f"{module}.{number}.{each}_proj.{kind}" for number in range(count)] for each in ("gate", "up", "down")
            )
            return [
                stack({name: tensors.pop(name) if name in tensors else self._read(name) for name in own}, 0)
                for own in names
            ]

        biases = stacks("bias") if f"{module}.0.down_proj.bias" in tensors else None
        experts = Experts(*stacks("weight"), variant=self.config.variant, biases=biases)
        self._unread |= dict.fromkeys(tensors)
        return experts

    def _experts_act_format(self, module: str) -> Format | None:
        format = self.act_format or self.checkpoint.notes.act_formats.get(f"{module}.0.down_proj")
        try:
            return format and arguments.row_local("act_format", format)
        except ValueError as error:
            warnings.warn(f"the experts' inputs stay wide: {error}", stacklevel=1)
            return None

    def _linear(self, layer: str, name: str) -> Linear:
        module = f"{layer}.{name}".lstrip(".")
        weight = self._cast(self._read(f"{module}.weight"))
        bias = self._cast(self._read(f"{module}.bias")) if f"{module}.bias" in self.tensors else None
        if not isinstance(weight, QArray):
            return Linear(name, weight, bias)
        format, scale = self.act_format or self.checkpoint.notes.act_formats.get(module), f"{module}.input_scale"
        is_static = (
            format and format.has_outer_scale and format.element == weight.format.element and scale in self.tensors
        )
        return Linear(name, weight, bias, format, jnp.asarray(self._read(scale)) if is_static else None)

    def _joined(self, name: str, parts: Sequence[Linear]) -> tuple[Linear, ...]:
        """On a mesh they stay apart, since each device needs its share of each."""
        if self.mesh or not self.fuses or not all(itertools.starmap(_can_join, itertools.pairwise(parts))):
            return tuple(self._placed_linear(each, _ROWS) for each in parts)
        weights: PyTree = [each.weight for each in parts]
        weight = concatenate(weights) if isinstance(weights[0], QArray) else jnp.concatenate(weights)
        biases = [each.bias for each in parts if each.bias is not None]
        return (
            dataclasses.replace(parts[0], name=name, weight=weight, bias=jnp.concatenate(biases) if biases else None),
        )

    def _array(self, name: str, split: int | None = None) -> jax.Array:
        return self._placed(self._cast(self._read(name)), split)

    def _read(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise CheckpointError(f"{self.checkpoint.folder} lacks {name!r}, which a {self.config.model_type} needs")
        self._unread.pop(name, None)
        return self.tensors[name]

    def _cast(self, tensor: Tensor) -> PyTree:
        return tensor if isinstance(tensor, QArray) else arguments.array("a wide tensor", tensor).astype(self.dtype)

    def _placed_linear(self, linear: Linear, split: int | None) -> Linear:
        bias, scale = self._placed(linear.bias, _ROWS if split == _ROWS else None), self._placed(linear.act_scale)
        return dataclasses.replace(linear, weight=self._placed(linear.weight, split), bias=bias, act_scale=scale)

    def _placed(self, tensor: Operand | None, split: int | None = None) -> PyTree:
        """`split` is the axis that the mesh's devices share out."""
        if self.mesh is None or tensor is None:
            return tensor
        spec = PartitionSpec() if split is None else PartitionSpec(*[None] * split, self.mesh.axis_names[-1])
        return (shard if isinstance(tensor, QArray) else jax.device_put)(tensor, NamedSharding(self.mesh, spec))


def _can_join(first: Linear, second: Linear) -> bool:
    def kind(each: Linear) -> tuple[object, ...]:
        scale = None if each.act_scale is None else each.act_scale.item()
        return getattr(each.weight, "format", None), each.weight.dtype, each.bias is None, each.act_format, scale

    if not isinstance(first.weight, QArray) or kind(first) != kind(second):
        return kind(first) == kind(second)
    try:
        jax.eval_shape(concatenate, [first.weight, second.weight])
    except ValueError:  # It would cut a block, or lose a global scale.
        return False
    return True
