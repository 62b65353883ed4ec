"""The weights of an expert layer."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxq.formats.format import Format
from jaxq.formats.qarray import Operand, QArray
from jaxq.formats.typing import PyTree
from jaxq.ops.experts.variants import ExpertVariant, get_variant, with_act_format
from jaxq.runtime import arguments

Biases = tuple[ArrayLike, ArrayLike, ArrayLike]


@jax.tree_util.register_pytree_with_keys_class
class Experts:
    """The weights of a mixture-of-experts layer, as a pytree for `moe`.

    There are E experts, each with I hidden units, for tokens of width H. Gate and up are copied into one array, for one
    launch, so build this once and not in each step.

    Args:
        gate: `[E, I, H]`, floating point or a `QArray`.
        up: Like gate, and in the same format.
        down: `[E, H, I]`.
        variant: "swiglu", "deepseek_v41", "gpt_oss", or an `ExpertVariant`.
        biases: Those of gate, up and down: `[E, I]` twice, and `[E, H]`.
        shared: `Experts` with E = 1, through which every token goes too, with a weight of one.
        act_format: Quantizes the input of each product, in place of the variant's rounding: "fp8_1x128", "mxfp8" or
            "mxfp4".

    Attributes:
        gate_up: `[E, 2, I, H]`.
        down: `[E, H, I]`.
        gate_up_bias: None, or `[E, 2, I]`.
        down_bias: None, or `[E, H]`.
        shared: None, or the shared expert.
        variant: The `ExpertVariant`, with any `act_format`.

    Example:
        ```python
        gate, up, down = (jaxq.quantize(w, "mxfp4") for w in jnp.ones((3, 4, 32, 32)))
        experts = jaxq.Experts(gate, up, down, variant="gpt_oss")
        assert len(experts) == 4
        ```
    """

    _FIELDS = ("gate_up", "down", "gate_up_bias", "down_bias", "shared")
    gate_up: Operand
    down: Operand
    gate_up_bias: jax.Array | None
    down_bias: jax.Array | None
    shared: "Experts | None"
    variant: ExpertVariant

    def __init__(
        self,
        gate: ArrayLike | QArray,
        up: ArrayLike | QArray,
        down: ArrayLike | QArray,
        *,
        variant: str | ExpertVariant = "swiglu",
        biases: Biases | None = None,
        shared: "Experts | None" = None,
        act_format: str | Format | None = None,
    ) -> None:
        gate_up_bias = down_bias = None
        if biases is not None:
            if len(biases) != 3:
                raise ValueError(f"biases has {len(biases)} members, but must have three: gate's, up's and down's")
            gate_bias, up_bias, down_bias = (arguments.array("a bias", each) for each in biases)
            gate_up_bias = stack({"the gate's bias": gate_bias, "up's": up_bias}, 1)
        self.variant = with_act_format(variant, act_format)
        self.gate_up = stack({"gate": arguments.operand("gate", gate), "up": arguments.operand("up", up)}, 1)
        self.down, self.shared = arguments.operand("down", down), shared
        self.gate_up_bias, self.down_bias = gate_up_bias, down_bias
        self.check()

    @classmethod
    def from_stacked(
        cls,
        gate_up: Operand,
        down: Operand,
        gate_up_bias: jax.Array | None = None,
        down_bias: jax.Array | None = None,
        shared: "Experts | None" = None,
        variant: str | ExpertVariant = "swiglu",
    ) -> Self:
        """Builds a layer from its attributes, with gate and up already stacked, and copies nothing."""
        experts = cls.tree_unflatten(get_variant(variant), (gate_up, down, gate_up_bias, down_bias, shared))
        experts.check()
        return experts

    @property
    def gate(self) -> Operand:
        """The gate's half of `gate_up`, `[E, I, H]`."""
        return self._member(0)

    @property
    def up(self) -> Operand:
        """The other half of `gate_up`, `[E, I, H]`."""
        return self._member(1)

    def __len__(self) -> int:
        """The number of experts, without the shared one."""
        return self.down.shape[0]

    def check(self) -> None:
        """Raises unless the parts fit each other. JAX rebuilds pytrees from any leaves, so ops call this."""
        shape, down = arguments.operand("gate_up", self.gate_up).shape, arguments.operand("down", self.down).shape
        if len(down) != 3 or shape != (down[0], 2, down[2], down[1]) or not down[0]:
            raise ValueError(
                f"gate and up have shape {shape[:1] + shape[2:]} and down {down}, "
                "but they must be [E, I, H] and [E, H, I], with E above 0"
            )
        for name, bias, wanted in (("gate_up_bias", self.gate_up_bias, shape), ("down_bias", self.down_bias, down)):
            if bias is not None:
                arguments.shaped(name, arguments.array(name, bias), wanted[:-1], "one value for each row")
        if self.variant.act_format is not None:
            arguments.row_local("act_format", self.variant.act_format)
        if self.shared is None:
            return
        if not isinstance(self.shared, Experts):
            raise TypeError(f"shared is a {type(self.shared).__name__}; pass Experts with E = 1")
        self.shared.check()
        if self.shared.down.shape[:2] != (1, down[1]) or self.shared.shared is not None:
            raise ValueError(f"shared.down has shape {self.shared.down.shape}, but must be one [1, {down[1]}, I] alone")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, PyTree]], ExpertVariant]:
        """Takes the pytree apart, for JAX. The variant is static."""
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in self._FIELDS], self.variant

    @classmethod
    def tree_unflatten(cls, variant: ExpertVariant, children: Sequence[PyTree]) -> Self:
        """Puts the pytree together, for JAX, without any check."""
        experts = object.__new__(cls)
        vars(experts).update(zip(cls._FIELDS, children, strict=True), variant=variant)
        return experts

    def _member(self, index: int) -> Operand:
        return jax.tree.map(
            lambda leaf: leaf[:, min(index, leaf.shape[1] - 1)] if leaf.ndim > 1 else leaf, self.gate_up
        )


def stack(members: dict[str, PyTree], axis: int) -> PyTree:
    """Arrays or QArrays along a new axis. Each keeps its own scales, even those of the whole tensor."""
    kinds = {
        name: (each.shape, each.format.name if isinstance(each, QArray) else each.dtype.name)
        for name, each in members.items()
    }
    (first, kind), *others = kinds.items()
    for name, other in others:
        if other != kind:
            raise ValueError(f"{first} is {kind[1]} {kind[0]} and {name} {other[1]} {other[0]}, but they must be alike")
    arrays = list(members.values())
    if not isinstance(arrays[0], QArray):
        return jnp.stack(arrays, axis)
    shape, global_scale = arrays[0].shape, None
    if arrays[0].format.two_level:
        globals_ = [jnp.float32(1) if each.global_scale is None else each.global_scale for each in arrays]
        rank = max(axis, *(each.ndim for each in globals_))
        spread = [
            jnp.broadcast_to(each.reshape(each.shape + (1,) * (rank - each.ndim)), shape[:rank]) for each in globals_
        ]
        global_scale = jnp.stack(spread, axis)
    scales = [jnp.broadcast_to(each.scales, (*shape[:axis], *each.scales.shape[axis:])) for each in arrays]
    codes = jnp.stack([each.codes for each in arrays], axis)
    return QArray(codes, jnp.stack(scales, axis), global_scale, arrays[0].format, arrays[0].source_dtype)
