"""How each of attention's formats rounds. The arithmetic on a tile serves the reference and the kernels alike."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats import blocks, scales
from jaxq.formats.bits import from_bits, to_bits, up_to_a_power_of_two
from jaxq.formats.dtypes import E4M3, E8M0, F32
from jaxq.formats.format import FORMATS, Format
from jaxq.formats.primitives import Primitives

TILE = 128  # The tokens of one head that are rounded together.
_PROBABILITIES_SCALE = 2.0**-11  # NVFP4's global scale for values of up to 1.


@dataclasses.dataclass(frozen=True)
class Rounding:
    """Blocks run along the axis that a product sums over, as tensor cores need.

    Attributes:
        qk: The format of queries and keys, whose blocks run along the width.
        v: That of a transposed tile of values, whose blocks run along the tokens.
        p: That of probabilities. A power of two times its input must give the same codes, since a kernel rounds
            them before it knows a row's largest.
        on_fp8_cores: Whether the products take the codes themselves. Keys are then centred and given a least scale,
            and the output is divided by the sum of the rounded probabilities, which the second product gives too.
    """

    qk: Format
    v: Format
    p: Format
    on_fp8_cores: bool = False


ROUNDINGS = {
    "fp8": Rounding(
        FORMATS["fp8_row"],
        Format("fp8_tile", E4M3, (2 * TILE, TILE), F32, "amax"),
        Format("fp8_1x128_e8m0", E4M3, (1, TILE), E8M0, "ceil"),
        on_fp8_cores=True,
    ),
    **{name: Rounding(FORMATS[name], FORMATS[name], FORMATS[name]) for name in ("mxfp8", "mxfp4", "nvfp4")},
}


def round_tile(
    x: jax.Array, least_scale: jax.Array | None, format: Format, dtype: np.dtype, primitives: Primitives
) -> jax.Array:
    return blocks.fake_quantize(x, outer_scale(x, least_scale, format, primitives), None, format, dtype, primitives)


def outer_scale(
    x: jax.Array, least_scale: jax.Array | None, format: Format, primitives: Primitives
) -> jax.Array | None:
    """A global scale is the tile's own, raised to a power of two. So bf16 holds every block format's results."""
    if least_scale is not None:
        return from_bits(jnp.maximum(to_bits(blocks.outer_scale(x, format, primitives)), to_bits(least_scale)))
    return up_to_a_power_of_two(blocks.outer_scale(x, format, primitives)) if format.two_level else None


def round_probabilities(p: jax.Array, format: Format, dtype: np.dtype, primitives: Primitives) -> jax.Array:
    """For [..., queries, keys], before they are divided by their sum: none is above 1."""
    outer = jnp.full((1,) * p.ndim, _PROBABILITIES_SCALE, F32) if format.two_level else None
    return blocks.fake_quantize(p, outer, None, format, dtype, primitives)


def scale_of_probabilities(amax: jax.Array, format: Format, primitives: Primitives) -> jax.Array:
    """The f32 scale that it gives to a block, from the bits of that block's largest value."""
    if not format.two_level:
        return scales.multiplier(scales.e8m0_scale(amax, format), None, format, primitives)
    outer = jnp.full((1,) * amax.ndim, _PROBABILITIES_SCALE, F32)
    code = scales.e4m3_scale(amax, outer, format, primitives, upwards=False)
    return scales.multiplier(code, outer, format, primitives)
