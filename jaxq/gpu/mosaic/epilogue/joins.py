"""Last steps that join each rounded result with the value at its place in a second array."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxq.formats.bits import bits_of
from jaxq.formats.epilogue import swiglu


class Join(NamedTuple):
    """A function of `other` and `result` in f32: in jax.numpy, and as PTX that updates the latter."""

    function: Callable[[jax.Array, jax.Array], jax.Array]
    code: str

    def on_pairs(self, results: str, others: str, name: str) -> str:
        """Code that updates a register with two values of the 16-bit type of this name."""
        halves = "".join(
            f"cvt.f32.{name} other, others{half}; cvt.f32.{name} result, results{half}; {self.code} "
            f"mov.f32 joined{half}, result;"
            for half in (0, 1)
        )
        return f"""{{ .reg .b16 others<2>, results<2>; .reg .f32 other, result, joined<2>;
        mov.b32 {{others0, others1}}, {others}; mov.b32 {{results0, results1}}, {results};
        {halves} cvt.rn.{name}x2.f32 {results}, joined1, joined0; }}"""


ADD = Join(jnp.add, "add.rn.f32 result, result, other;")
SWIGLU = Join(
    swiglu,
    f"""{{ .reg .f32 sigmoid; mul.rn.f32 sigmoid, other, 0f{bits_of(-math.log2(math.e)).view("uint32"):08X};
    ex2.approx.ftz.f32 sigmoid, sigmoid; add.rn.f32 sigmoid, sigmoid, 1.0; rcp.approx.ftz.f32 sigmoid, sigmoid;
    mul.rn.f32 other, other, sigmoid; mul.rn.f32 result, other, result; }}""",
)
