"""Looks 4-bit codes up in a codebook's 16 levels, inside a kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats.codebook import Codebook


def select_levels(codes: jax.Array, codebook: Codebook) -> jax.Array:
    """Of unpacked codes. A kernel cannot hold a table to gather from."""
    cases = [jnp.full(codes.shape, level, np.int8) for level in codebook.levels.tolist()]
    return lax.select_n(codes.astype(np.int32), *cases)


def look_up(targets: list[str], source: str, codebook: Codebook) -> str:
    """PTX for the levels of a register's first four or all eight nibbles, four to a target, which may be the source.

    `prmt` picks among eight bytes. So one picks in each half of the codebook, and a third between those by the top bit.
    """
    table = codebook.levels.view(np.uint32)
    lines = [
        "{ .reg .b32 within, side, lower, upper;",
        f"and.b32 within, {source}, 0x77777777; shr.u32 side, {source}, 1;",
        "lop3.b32 side, side, 0x44444444, 0x32103210, 0xEA;",
    ]
    for index, target in enumerate(targets):
        lines += [
            "shr.u32 within, within, 16; shr.u32 side, side, 16;" if index else "",
            f"prmt.b32 lower, {table[0]}, {table[1]}, within; prmt.b32 upper, {table[2]}, {table[3]}, within;",
            f"prmt.b32 {target}, lower, upper, side;",
        ]
    return "\n".join([*lines, "}"])
